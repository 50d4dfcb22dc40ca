"""Causal attention over a token-major paged cache."""

from infinishim.compat.infinicore._calls import AnyTensor, attention_output, submit
from infinishim.routing.operators.attention import CORE_MHA_KVCACHE


def mha_kvcache(
    q: AnyTensor,
    k_cache: AnyTensor,
    v_cache: AnyTensor,
    seqlens_k: AnyTensor,
    block_table: AnyTensor,
    alibi_slopes: AnyTensor | None = None,
    scale: float = 1.0,
    *,
    out: AnyTensor | None = None,
) -> AnyTensor:
    """Attend q (batch, queries, heads, head_dim) causally to caches (blocks, block_size, kv_heads, size).

    `seqlens_k` counts the queries. Returns `out`, or a new (batch, queries, heads, value_dim).
    """
    if out is None:
        out = attention_output(q, v_cache)
    submit(CORE_MHA_KVCACHE, (q, k_cache, v_cache, seqlens_k, block_table, alibi_slopes, scale, out))
    return out
