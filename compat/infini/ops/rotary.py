"""Rotary embedding."""

from torch import Tensor

from infinishim.dispatch.arguments import REQUIRED
from infinishim.routing.operators.rotary import ROTARY_EMBEDDING, ROTARY_EMBEDDING_INFINILM


def rotary_embedding_infinilm(
    input: Tensor,
    pos_ids: Tensor,
    sin_table: Tensor,
    cos_table: Tensor,
    is_neox: bool,
    out: Tensor,
    *,
    stream: int | None = None,
    implementation_index: int | None = None,
) -> None:
    """Turn whole heads of ([batch,] tokens, heads, head_dim). `is_neox=True` pairs neighbouring dims."""
    args = input, pos_ids, sin_table, cos_table, is_neox, out
    ROTARY_EMBEDDING_INFINILM.call(args, stream, implementation_index)


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None = None,
    cos_sin_cache: Tensor = REQUIRED,
    head_size: int = REQUIRED,
    is_neox: bool = REQUIRED,
    rope_dim_offset: int = 0,
    inverse: bool = False,
    *,
    stream: int | None = None,
    implementation_index: int | None = None,
) -> None:
    """Turn `query` and `key` in place. A table row is cosines, then sines. `is_neox=True` pairs halves."""
    args = positions, query, key, cos_sin_cache, head_size, is_neox, rope_dim_offset, inverse
    ROTARY_EMBEDDING.call(args, stream, implementation_index)
