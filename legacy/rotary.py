"""Legacy rotary embedding."""

from torch import Tensor

from infinishim.legacy.contracts import rotary
from infinishim.legacy.operator import legacy_dispatcher

_ROTARY_EMBEDDING = legacy_dispatcher(rotary.rotary_embedding)


def rotary_embedding_infinilm(
    input: Tensor, pos_ids: Tensor, sin_table: Tensor, cos_table: Tensor, is_neox: bool, out: Tensor
) -> None:
    """Turn whole heads of ([batch,] tokens, heads, head_dim). `is_neox=True` pairs neighbouring dims."""
    _ROTARY_EMBEDDING.call((input, pos_ids, sin_table, cos_table, is_neox, out))
