"""Legacy attention and its cache write. Paged caches are head-major, except those of the `mha_*` pair."""

from ...core.expect import Sizes
from ...core.signature import Input, Output, Written
from ...core.specs import TensorSpec
from ...kernels.attention import Attention
from ...kernels.attention.validate import match_slopes, match_varlen, validated
from ...kernels.cache_write import CacheWrite
from ...kernels.cache_write.validate import cache_write


def _token_major(sizes: Sizes, k_cache: TensorSpec, v_cache: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    """View head-major caches in FlashAttention's axis order, (blocks, block_size, kv_heads, size)."""
    sizes.match(k_cache, "blocks kv_heads block_size head_dim")
    sizes.match(v_cache, "blocks kv_heads block_size value_dim")
    return k_cache.transpose(1, 2), v_cache.transpose(1, 2)


def paged_attention(
    q: Input,
    k_cache: Input,
    v_cache: Input,
    block_tables: Input,
    seq_lens: Input,
    alibi_slopes: Input | None,
    scale: float,
    out: Output,
) -> Attention:
    sizes = Sizes()
    sizes.match(q, "batch heads head_dim")
    k, v = _token_major(sizes, k_cache, v_cache)
    sizes.match(block_tables, "batch table_width")
    sizes.match(seq_lens, "batch")
    sizes.match(out, "batch heads value_dim")
    match_slopes(sizes, alibi_slopes)
    return validated(
        Attention(
            q.unsqueeze(1), k, v, out.unsqueeze(1), scale, table=block_tables, kv_lens=seq_lens,
            window_right=0, alibi=alibi_slopes, clamps_lengths=True,
        )
    )  # fmt: skip


def paged_attention_prefill(
    q: Input,
    k_cache: Input,
    v_cache: Input,
    block_tables: Input,
    seq_lens: Input,
    cum_seq_lens_q: Input,
    alibi_slopes: Input | None,
    scale: float,
    out: Output,
) -> Attention:
    sizes = Sizes()
    sizes.match(q, "tokens heads head_dim")
    k, v = _token_major(sizes, k_cache, v_cache)
    sizes.match(block_tables, "batch table_width")
    sizes.match(seq_lens, "batch")
    sizes.match(cum_seq_lens_q, "batch+1")
    sizes.match(out, "tokens heads value_dim")
    match_slopes(sizes, alibi_slopes)
    return validated(
        Attention(
            q, k, v, out, scale, table=block_tables, kv_lens=seq_lens, cu_q=cum_seq_lens_q,
            window_right=0, alibi=alibi_slopes,
        )
    )  # fmt: skip


def paged_caching(k: Input, v: Input, slot_mapping: Input, k_cache: Written, v_cache: Written) -> CacheWrite:
    sizes = Sizes()
    sizes.match(k, "tokens kv_heads head_dim")
    sizes.match(v, "tokens kv_heads value_dim")
    sizes.match(slot_mapping, "slots")
    return cache_write(k, v, slot_mapping, *_token_major(sizes, k_cache, v_cache))


def mha_kvcache(
    q: Input,
    k_cache: Input,
    v_cache: Input,
    seqlens_k: Input,
    block_table: Input,
    alibi_slopes: Input | None,
    scale: float,
    out: Output,
) -> Attention:
    sizes = Sizes()
    sizes.match(q, "batch queries heads head_dim")
    sizes.match(k_cache, "blocks block_size kv_heads head_dim")
    sizes.match(v_cache, "blocks block_size kv_heads value_dim")
    sizes.match(seqlens_k, "batch")
    sizes.match(block_table, "batch table_width")
    sizes.match(out, "batch queries heads value_dim")
    match_slopes(sizes, alibi_slopes)
    return validated(
        Attention(
            q, k_cache, v_cache, out, scale, table=block_table, kv_lens=seqlens_k,
            window_right=0, alibi=alibi_slopes,
        )
    )  # fmt: skip


def mha_varlen(
    q: Input,
    k: Input,
    v: Input,
    cum_seqlens_q: Input,
    cum_seqlens_k: Input,
    block_table: Input | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    alibi_slopes: Input | None,
    scale: float,
    out: Output,
) -> Attention:
    sizes = Sizes()
    match_varlen(sizes, q, k, v, cum_seqlens_q, cum_seqlens_k, block_table, out)
    match_slopes(sizes, alibi_slopes)
    return validated(
        Attention(
            q, k, v, out, scale, table=block_table, cu_q=cum_seqlens_q, cu_k=cum_seqlens_k,
            window_right=0, alibi=alibi_slopes, max_q=max_seqlen_q, max_k=max_seqlen_k,
        )
    )  # fmt: skip
