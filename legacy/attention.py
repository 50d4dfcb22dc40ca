"""Legacy paged attention and the cache writes.

Paged caches are (blocks, kv_heads, block_size, size). Indices are int32, int64 or uint32, and are read as they are.
"""

from torch import Tensor

from infinishim.dispatch.arguments import REQUIRED
from infinishim.legacy.contracts import attention
from infinishim.legacy.operator import legacy_dispatcher

_DECODE = legacy_dispatcher(attention.paged_attention)
_PREFILL = legacy_dispatcher(attention.paged_attention_prefill)
_CACHING = legacy_dispatcher(attention.paged_caching)


def paged_attention_infinilm(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    alibi_slopes: Tensor | None = None,
    scale: float = REQUIRED,
    out: Tensor = REQUIRED,
) -> None:
    """Attend one query per sequence, (batch, heads, head_dim), to its `seq_lens` cached tokens. Writes `out`."""
    _DECODE.call((q, k_cache, v_cache, block_tables, seq_lens, alibi_slopes, scale, out))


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
) -> None:
    """Attend packed queries, (tokens, heads, head_dim), causally. `seq_lens` counts them too. Writes `out`."""
    _PREFILL.call((q, k_cache, v_cache, block_tables, seq_lens, cum_seq_lens_q, alibi_slopes, scale, out))


def paged_caching_infinilm(k: Tensor, v: Tensor, slot_mapping: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    """Copy row t of k and v, (tokens, kv_heads, size), to slot `slot_mapping[t]`, unless that is negative."""
    _CACHING.call((k, v, slot_mapping, k_cache, v_cache))


_KV_CACHING = legacy_dispatcher(attention.kv_caching)


def kv_caching_infinilm(k: Tensor, v: Tensor, past_kv_lengths: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    """Copy k and v, (batch, kv_heads, tokens, size), into dense caches from `past_kv_lengths` onwards."""
    _KV_CACHING.call((k, v, past_kv_lengths, k_cache, v_cache))
