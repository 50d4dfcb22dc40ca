"""How a prefill's work is divided, as far as metadata can tell: evenly, or by a plan made on the device.

Times are counted in keys: how long a worker takes over one key of a tile with heads of 128.
"""

import math
from typing import NamedTuple

from infinishim.kernels.attention.common import key_bytes
from infinishim.kernels.attention.pieces import row_words
from infinishim.kernels.attention.prefill.planner import INVARIANT_KEYS, INVARIANT_PIECES, LEAST_KEYS
from infinishim.kernels.attention.problem import AttentionProblem

_CACHED_BYTES = 24 << 20
"""How much of K and V the tiles in flight may share, so that they find it in the L2 cache."""
_SPARE_UNITS = 6
"""Per worker: how many units a plan may add by splitting."""
_STORED_TILES = 3
"""Per worker: how many full tiles the pieces may fill."""
_STORED_BYTES = 56 << 20
"""And the most that they may take in all."""
_SHORT_KEYS = 1024
"""Up to this many keys, no order or split that a plan could find pays for the planning."""
_PLAN_TIME = 480
_MERGE_TIME = 200
"""For nearly empty tiles. Full ones take twice as long."""
_LEAST_PIECE = 128
"""Keys in a piece of an even split."""
_RAGGED = 0.4
"""The share of their bound that the sequences of a batch are taken to reach, on average."""
_SHARES = 1.4
"""A lone sequence needs no split if a worker's share is this many times its longest tile."""
_MANY_WAVES = 8
"""Nor with so many tiles for each worker."""
_SPARSE_WAVES = 1.5
"""Below this many tiles for each worker, a second wave is mostly empty."""


class Shape(NamedTuple):
    """What must be known of a prefill kernel."""

    rows: int
    """In a tile."""
    keys: int
    """In a block."""
    workers: int
    """Programs that run at once."""
    draws: bool = False
    """Whether they stay, and draw their units from a counter."""


class Division(NamedTuple):
    slots: int
    """The most tiles that the batch can have."""
    pieces: int
    """Of every tile's keys; 0 leaves them to the planner."""
    spare_units: int = 0
    """The most that splitting adds to the slots."""
    piece_tokens: int = 0
    """The most tokens that it stores."""


def most_keys(op: AttentionProblem) -> int:
    """Of one sequence, by its table, the pool and the caller's hint. Only speed depends on it."""
    return min(op.capacity, math.prod(op.k.shape[:-2]), op.max_k or op.capacity)


def cached_keys(op: AttentionProblem) -> int:
    """Keys of one KV head that the L2 cache holds."""
    return _CACHED_BYTES // key_bytes(op)


def suits_line(op: AttentionProblem, shape: Shape) -> bool:
    """Whether the keys can be shared out as decode does it, which needs no plan.

    That reads a sequence's keys anew for each of its tiles, and knows nothing of causality. So the average sequence
    must be one tile, and the masked keys of the longest one possible must take less time than planning.
    """
    span = shape.rows // op.group
    if op.num_splits == 1 or not 0 < op.query_tokens <= op.batch * span or op.kv_heads > shape.workers:
        return False
    masked = op.most_queries**2 / 2 * op.kv_heads / span
    return masked <= 2 * _PLAN_TIME * shape.workers


def leaves_workers_idle(op: AttentionProblem, shape: Shape, division: Division) -> bool:
    """Whether whole tiles make a second wave that is mostly empty, and lasts longer than a merge."""
    return shape.workers < division.slots < _SPARSE_WAVES * shape.workers and most_keys(op) > _SHORT_KEYS // 2


def divide(op: AttentionProblem, shape: Shape) -> Division:
    slots, keys = _slots(op, shape.rows), most_keys(op)
    if op.batch_invariant:  # no hint may change a result
        lone = min(op.batch, op.query_tokens) if op.cu_q is not None or op.is_decode else 0
        pieces = min(op.capacity // INVARIANT_KEYS.value + 1, INVARIANT_PIECES.value)
        spare_units = lone * -(-op.group // shape.rows) * op.kv_heads * (pieces - 1)
        return Division(slots, 0, spare_units, lone * pieces * (pieces > 1))
    if slots <= shape.workers and (pieces := 1 if op.num_splits == 1 else _even_pieces(op, shape, slots)):
        return Division(slots, pieces, slots * (pieces - 1), op.query_tokens * pieces * (pieces > 1))
    if keys <= _SHORT_KEYS:
        return Division(slots, 1)
    # A lone sequence's average tile sees at least half as many keys as there are queries.
    waves = slots / shape.workers
    if op.batch == 1 and (waves > _MANY_WAVES or waves * op.query_tokens / 2 >= _SHARES * keys):
        return Division(slots, int(keys * op.kv_heads <= cached_keys(op)))
    pieces = min(-(-keys // LEAST_KEYS.value), shape.workers) + 1
    tokens = min(op.query_tokens * pieces, _stored_rows(op, shape) // op.heads)
    if op.num_splits == 1 or not tokens:
        return Division(slots, 0)
    return Division(slots, 0, min(slots * pieces, _SPARE_UNITS * shape.workers), tokens)


def _slots(op: AttentionProblem, rows: int) -> int:
    if op.cu_q is None:
        return op.batch * -(-op.q.shape[1] * op.group // rows) * op.kv_heads
    return (op.query_tokens * op.group + op.batch * (rows - 1)) // rows * op.kv_heads


def _stored_rows(op: AttentionProblem, shape: Shape) -> int:
    return min(_STORED_TILES * shape.workers * shape.rows, _STORED_BYTES // (4 * row_words(op.value_dim)))


def _even_pieces(op: AttentionProblem, shape: Shape, slots: int) -> int:
    """Pieces for a batch whose tiles all run at once, or 0 if a plan is likely to finish sooner."""
    keys, rows = most_keys(op), max(op.query_tokens * op.heads, 1)
    pieces = max(1, min(shape.workers // max(slots, 1), keys // _LEAST_PIECE, _stored_rows(op, shape) // rows))
    whole = keys * (op.head_dim + op.value_dim + 64) / 320
    merging = _MERGE_TIME * (1 + rows * pieces / (shape.workers * shape.rows))
    planned = _PLAN_TIME + merging + whole * slots / shape.workers * (1 if op.batch == 1 else _RAGGED)
    return min((whole, 1), (whole / pieces + merging, pieces), (planned, 0))[1]
