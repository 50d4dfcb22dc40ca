"""Legacy paged attention and its cache write.

Caches are (blocks, kv_heads, block_size, size). Indices are int32, int64 or uint32, and are read as they are.
"""

from torch import Tensor

from ..core.arguments import REQUIRED
from .contracts import attention
from .operator import LegacyOperator

_DECODE = LegacyOperator(attention.paged_attention)
_PREFILL = LegacyOperator(attention.paged_attention_prefill)
_CACHING = LegacyOperator(attention.paged_caching)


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
