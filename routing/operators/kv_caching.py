"""The dense cache write, which has no canonical replacement."""

from ...legacy.contracts.kv_caching import kv_caching
from ..route import Route

KV_CACHING = Route("infini.ops.kv_caching_infinilm", kv_caching)
CORE_KV_CACHING = Route("infinicore.kv_caching", kv_caching)
