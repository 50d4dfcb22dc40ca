"""Prefill over a head-major paged cache."""

from infinishim.compat.infinicore._calls import AnyTensor, attention_output, submit
from infinishim.routing.operators.attention import CORE_PAGED_ATTENTION_PREFILL


def paged_attention_prefill(
    q: AnyTensor,
    k_cache: AnyTensor,
    v_cache: AnyTensor,
    block_tables: AnyTensor,
    history_lens: AnyTensor,
    cu_seqlens_q: AnyTensor,
    alibi_slopes: AnyTensor | None = None,
    scale: float = 1.0,
    *,
    out: AnyTensor | None = None,
) -> AnyTensor:
    """Attend packed q (tokens, heads, head_dim) causally to caches (blocks, kv_heads, block_size, size).

    `history_lens` is the total length, new tokens included. Returns `out`, or a new (tokens, heads, value_dim).
    """
    if out is None:
        out = attention_output(q, v_cache)
    args = q, k_cache, v_cache, block_tables, history_lens, cu_seqlens_q, alibi_slopes, scale, out
    submit(CORE_PAGED_ATTENTION_PREFILL, args, queued=False)
    return out
