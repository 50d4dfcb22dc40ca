"""Rotary position embedding."""

import enum
from typing import Any

from infinishim.compat.infinicore._calls import AnyTensor, allocate, shape_of, submit
from infinishim.core.errors import InvalidCallError
from infinishim.routing.operators.rotary import CORE_ROPE


class RopeAlgo(enum.IntEnum):
    """Which two elements of a head turn together."""

    GPT_J = 0
    """Neighbours: 2i and 2i + 1."""
    GPT_NEOX = 1
    """Halves: i and i + head_dim / 2."""


_INTERLEAVES = {0: True, 1: False}


def _interleaves(algo: Any) -> bool:
    number = getattr(algo, "value", algo)  # upstream's enum is no int
    if type(number) is not int or number not in _INTERLEAVES:
        raise InvalidCallError(f"rope: algo is {algo!r}; needs RopeAlgo.GPT_J or RopeAlgo.GPT_NEOX")
    return _INTERLEAVES[number]


def rope(
    x: AnyTensor,
    pos_ids: AnyTensor,
    sin_table: AnyTensor,
    cos_table: AnyTensor,
    algo: RopeAlgo = RopeAlgo.GPT_NEOX,
    *,
    out: AnyTensor | None = None,
) -> AnyTensor:
    """Rotate x, ([batch,] tokens, heads, head_dim), by rows `pos_ids` of the tables, (positions, head_dim / 2).

    Returns `out`, which may be x, or a new contiguous tensor.
    """
    if out is None:
        out = allocate(x, shape_of(x))
    submit(CORE_ROPE, (x, pos_ids, sin_table, cos_table, _interleaves(algo), out))
    return out
