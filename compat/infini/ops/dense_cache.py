"""The dense cache write."""

from torch import Tensor

from ....routing.operators.kv_caching import KV_CACHING


def kv_caching_infinilm(
    k: Tensor,
    v: Tensor,
    past_kv_lengths: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    stream: int | None = None,
    implementation_index: int | None = None,
) -> None:
    """Copy k and v, (batch, kv_heads, tokens, size), into dense caches from `past_kv_lengths` onwards."""
    KV_CACHING.call((k, v, past_kv_lengths, k_cache, v_cache), stream, implementation_index)
