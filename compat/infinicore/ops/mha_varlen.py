"""Causal attention over sequences of unequal length."""

from infinishim.compat.infinicore._calls import AnyTensor, attention_output, submit
from infinishim.routing.operators.attention import CORE_MHA_VARLEN


def mha_varlen(
    q: AnyTensor,
    k: AnyTensor,
    v: AnyTensor,
    cum_seqlens_q: AnyTensor,
    cum_seqlens_k: AnyTensor,
    block_table: AnyTensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    alibi_slopes: AnyTensor | None = None,
    scale: float = 1.0,
    *,
    out: AnyTensor | None = None,
) -> AnyTensor:
    """Attend packed q (tokens, heads, head_dim) causally to k and v.

    They are (blocks, block_size, kv_heads, size), or packed (keys, kv_heads, size) if `block_table` is None.
    Returns `out`, or a new (tokens, heads, value_dim).
    """
    if out is None:
        out = attention_output(q, v)
    args = q, k, v, cum_seqlens_q, cum_seqlens_k, block_table, max_seqlen_q, max_seqlen_k, alibi_slopes, scale, out
    submit(CORE_MHA_VARLEN, args)
    return out
