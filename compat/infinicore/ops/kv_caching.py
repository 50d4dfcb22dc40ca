"""The write to a dense cache."""

from infinishim.compat.infinicore._calls import AnyTensor, submit
from infinishim.routing.operators.attention import CORE_KV_CACHING


def kv_caching(
    k_cache: AnyTensor, v_cache: AnyTensor, k: AnyTensor, v: AnyTensor, past_kv_lengths: AnyTensor
) -> tuple[AnyTensor, AnyTensor]:
    """Copy k and v, (batch, kv_heads, tokens, size), into the caches from position `past_kv_lengths[b]` on."""
    submit(CORE_KV_CACHING, (k, v, past_kv_lengths, k_cache, v_cache))
    return k_cache, v_cache
