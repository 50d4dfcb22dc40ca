"""Decode over a head-major paged cache."""

from infinishim.compat.infinicore._calls import AnyTensor, attention_output, submit
from infinishim.routing.operators.attention import CORE_PAGED_ATTENTION


def paged_attention(
    q: AnyTensor,
    k_cache: AnyTensor,
    v_cache: AnyTensor,
    block_tables: AnyTensor,
    cache_lens: AnyTensor,
    alibi_slopes: AnyTensor | None = None,
    scale: float = 1.0,
    *,
    out: AnyTensor | None = None,
) -> AnyTensor:
    """Attend q (batch, heads, head_dim) to caches (blocks, kv_heads, block_size, size).

    `cache_lens` counts the current token. Returns `out`, or a new (batch, heads, value_dim).
    """
    if out is None:
        out = attention_output(q, v_cache)
    submit(CORE_PAGED_ATTENTION, (q, k_cache, v_cache, block_tables, cache_lens, alibi_slopes, scale, out))
    return out
