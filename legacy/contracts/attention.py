"""Legacy attention and the cache writes. Paged caches are head-major, except those of the `mha_*` pair."""

from infinishim.core.expect import INDEX_DTYPES, Sizes, expect, expect_dtype, expect_one_dtype, expect_writable
from infinishim.core.signature import Input, Output, Written
from infinishim.core.specs import TensorSpec
from infinishim.kernels.attention import Attention
from infinishim.kernels.attention.metadata_checks import match_slopes, match_varlen, validated
from infinishim.kernels.cache_write import CacheWrite
from infinishim.kernels.cache_write.operation import cache_write
from infinishim.kernels.kv_caching import DenseWrite
from infinishim.kernels.torch_call import FLOAT_DTYPES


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


def kv_caching(k: Input, v: Input, past_kv_lengths: Input, k_cache: Written, v_cache: Written) -> DenseWrite:
    sizes = Sizes()
    sizes.match(k, "batch kv_heads tokens head_dim")
    sizes.match(v, "batch kv_heads tokens value_dim")
    sizes.match(past_kv_lengths, "batch")
    sizes.match(k_cache, "batch kv_heads capacity head_dim")
    sizes.match(v_cache, "batch kv_heads capacity value_dim")
    fits = sizes["tokens"] <= sizes["capacity"]
    expect(fits, "the shape of k", k.shape, f"at most the {sizes['capacity']} tokens that k_cache holds")
    expect_one_dtype(FLOAT_DTYPES, k, v, k_cache, v_cache)
    expect_dtype(INDEX_DTYPES, past_kv_lengths)
    expect_writable(k_cache, v_cache)
    return DenseWrite(k, v, past_kv_lengths, k_cache, v_cache)
