"""The legacy write to a dense cache."""

from torch import Tensor

from .contracts import kv_caching
from .operator import LegacyOperator

_KV_CACHING = LegacyOperator(kv_caching.kv_caching)


def kv_caching_infinilm(k: Tensor, v: Tensor, past_kv_lengths: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    """Copy k and v, (batch, kv_heads, tokens, size), into dense caches from `past_kv_lengths` onwards."""
    _KV_CACHING.call((k, v, past_kv_lengths, k_cache, v_cache))
