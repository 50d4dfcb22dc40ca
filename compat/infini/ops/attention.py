"""Legacy attention and the cache writes."""

from torch import Tensor

from infinishim.dispatch.arguments import REQUIRED
from infinishim.routing.operators.attention import KV_CACHING, PAGED_ATTENTION, PAGED_ATTENTION_PREFILL, PAGED_CACHING


def paged_attention_infinilm(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    alibi_slopes: Tensor | None = None,
    scale: float = REQUIRED,
    out: Tensor = REQUIRED,
    *,
    stream: int | None = None,
    implementation_index: int | None = None,
) -> None:
    """Decode: q (batch, heads, head_dim) over caches (blocks, kv_heads, block_size, size). Writes `out`."""
    args = q, k_cache, v_cache, block_tables, seq_lens, alibi_slopes, scale, out
    PAGED_ATTENTION.call(args, stream, implementation_index)


def paged_attention_prefill_infinilm(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    cum_seq_lens_q: Tensor,
    alibi_slopes: Tensor | None = None,
    scale: float = REQUIRED,
    out: Tensor = REQUIRED,
    *,
    stream: int | None = None,
    implementation_index: int | None = None,
) -> None:
    """Causal prefill of packed q (tokens, heads, head_dim). `seq_lens` counts the new tokens. Writes `out`."""
    args = q, k_cache, v_cache, block_tables, seq_lens, cum_seq_lens_q, alibi_slopes, scale, out
    PAGED_ATTENTION_PREFILL.call(args, stream, implementation_index)


def paged_caching_infinilm(
    k: Tensor,
    v: Tensor,
    slot_mapping: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    stream: int | None = None,
    implementation_index: int | None = None,
) -> None:
    """Copy row t of k and v, (tokens, kv_heads, size), to slot `slot_mapping[t]`, unless that is negative."""
    PAGED_CACHING.call((k, v, slot_mapping, k_cache, v_cache), stream, implementation_index)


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
