"""The write to a head-major paged cache."""

from infinishim.compat.infinicore._calls import AnyTensor, submit
from infinishim.routing.operators.attention import CORE_PAGED_CACHING


def paged_caching(
    k_cache: AnyTensor, v_cache: AnyTensor, k: AnyTensor, v: AnyTensor, slot_mapping: AnyTensor
) -> tuple[AnyTensor, AnyTensor]:
    """Copy row t of k and v, (tokens, kv_heads, size), to slot `slot_mapping[t]`, unless that is negative."""
    submit(CORE_PAGED_CACHING, (k, v, slot_mapping, k_cache, v_cache))
    return k_cache, v_cache
