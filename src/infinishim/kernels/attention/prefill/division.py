"""How a prefill's work is divided, as far as metadata can tell: not at all, in one wave, or by a plan.

Times are counted in keys: how long a worker takes over one key of a tile with heads of 128.
"""

import math
from typing import NamedTuple

from infinishim.kernels.attention.common import key_bytes
from infinishim.kernels.attention.pieces import row_words
from infinishim.kernels.attention.prefill.planner import INVARIANT_KEYS, INVARIANT_PIECES, LEAST_KEYS
from infinishim.kernels.attention.prefill.schedule import PLANNED, WAVE, WHOLE
from infinishim.kernels.attention.prefill.tiles import SEARCH_WIDTH
from infinishim.kernels.attention.prefill.wave import WAVE_KEYS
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
_PLAN_TIME = 800
_MERGE_TIME = 300
_RAGGED = 0.45
"""The share of their bound that the sequences of a batch are taken to reach, on average."""
_ROUNDING = 0.5
"""The workers that each tile of a ragged batch is taken to waste in a wave, since its pieces are rounded up."""
_BUSY_WAVES = 0.6
"""With more tiles than this for each worker, few would be idle without a split."""
_TAIL_TIME, _TAIL_SHARE, _LONGEST_TAIL = 1500, 0.7, 4200
"""How long a tile may then be and still need no split: a time, a share of a worker's prompts more, and the most.
Where one wave does not suit, it may also take the time that a plan would."""
_SHARERS = 4
"""If this many tiles of each KV head run at once, they share enough of its keys in any order."""
_MASKED_TIME = 400
"""How long a worker may spend on masked keys, along the line."""
_REREAD_BYTES, _DRAFT_TOKENS = 96 << 20, 8
"""How much of a sequence it may read again for a second tile. Batches of drafts are taken to have no such tile."""
_SHARES = 1.4
"""A lone sequence needs no split if a worker's share is this many times its longest tile."""
_MANY_WAVES = 8
"""Nor with so many tiles for each worker."""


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
    way: int
    """The value of `PLANNED`, `WHOLE` or `WAVE`."""
    spare_units: int = 0
    """The most that splitting adds to the slots or, without a split, the leads of `whole_unit`."""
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
    must fit one tile, and even the longest one possible must have few masked keys and little to read again.
    """
    span = shape.rows // op.group
    if op.num_splits == 1 or not 0 < op.query_tokens <= op.batch * span or op.kv_heads > shape.workers:
        return False
    may_reread = min(op.most_queries, op.query_tokens - op.batch + 1) > span
    if may_reread and op.query_tokens > _DRAFT_TOKENS * op.batch and _most_bytes(op) > _REREAD_BYTES:
        return False
    return op.most_queries**2 / 2 * op.kv_heads / span <= _MASKED_TIME * shape.workers


def divide(op: AttentionProblem, shape: Shape) -> Division:
    slots, keys = _slots(op, shape.rows), most_keys(op)
    if op.batch_invariant:  # no hint may change a result
        lone = min(op.batch, op.query_tokens) if op.cu_q is not None or op.is_decode else 0
        pieces = min(op.capacity // INVARIANT_KEYS.value + 1, INVARIANT_PIECES.value)
        spare_units = lone * -(-op.group // shape.rows) * op.kv_heads * (pieces - 1)
        return Division(slots, PLANNED.value, spare_units, lone * pieces * (pieces > 1))
    if _needs_no_split(op, shape, slots):
        return Division(slots, WHOLE.value, _leads(op, shape, slots))
    if _suits_wave(op, shape, slots):
        rows = min(shape.rows, op.q.shape[-3] * op.group)
        units = min(shape.workers, slots * (keys // WAVE_KEYS.value + 1), _stored_rows(op, shape) // rows)
        return Division(slots, WAVE.value, units - slots, -(-units * rows // op.heads))
    # A lone sequence's average tile sees at least half as many keys as there are queries.
    waves = slots / shape.workers
    if op.batch == 1 and (waves > _MANY_WAVES or waves * op.query_tokens / 2 >= _SHARES * keys):
        return Division(slots, (WHOLE if _is_cached(op) else PLANNED).value)
    pieces = min(-(-keys // LEAST_KEYS.value), shape.workers) + 1
    tokens = min(op.query_tokens * pieces, _stored_rows(op, shape) // op.heads)
    if op.num_splits == 1 or not tokens:
        return Division(slots, PLANNED.value)
    return Division(slots, PLANNED.value, min(slots * pieces, _SPARE_UNITS * shape.workers), tokens)


def _slots(op: AttentionProblem, rows: int) -> int:
    if op.cu_q is None:
        return op.batch * -(-op.q.shape[1] * op.group // rows) * op.kv_heads
    return (op.query_tokens * op.group + op.batch * (rows - 1)) // rows * op.kv_heads


def _leads(op: AttentionProblem, shape: Shape, slots: int) -> int:
    """Those of `whole_unit`. Each leaves a slot idle and reads its keys out of turn, so a worker gets one at most."""
    leads = op.batch * op.kv_heads
    return leads if op.cu_q is not None and op.batch > 1 and leads <= shape.workers < slots else 0


def _stored_rows(op: AttentionProblem, shape: Shape) -> int:
    return min(_STORED_TILES * shape.workers * shape.rows, _STORED_BYTES // (4 * row_words(op.value_dim)))


def _most_bytes(op: AttentionProblem) -> int:
    """Of one sequence's keys and values."""
    return most_keys(op) * op.kv_heads * key_bytes(op)


def _is_cached(op: AttentionProblem) -> bool:
    """Whether the L2 cache holds any one sequence, so that the order of its tiles does not matter."""
    return _most_bytes(op) <= _CACHED_BYTES


def _longest(op: AttentionProblem) -> float:
    """The time of the longest tile possible."""
    return most_keys(op) * (op.head_dim + op.value_dim + 64) / 320


def _needs_no_split(op: AttentionProblem, shape: Shape, slots: int) -> bool:
    """Whether whole tiles, in any order, are likely to finish first."""
    waves, longest, keys = slots / shape.workers, _longest(op), most_keys(op)
    prompts = waves * longest * min(op.most_queries / max(keys, 1), 1)
    suits_wave, planning = _suits_wave(op, shape, slots), _PLAN_TIME + _MERGE_TIME
    if _is_cached(op) or op.kv_heads * _SHARERS <= shape.workers:
        tail = _TAIL_TIME + _TAIL_SHARE * prompts + (0 if suits_wave else planning)
        if waves > _BUSY_WAVES and longest <= min(tail, _LONGEST_TAIL):
            return True
        if op.batch == 1 and 1 < waves <= 2:
            # A lone sequence's tiles run from the longest down, so those of the second wave follow the shortest.
            paired, share = 2 * (longest - prompts / waves**2), longest * waves - prompts / 2
            if max(paired, longest) <= share + 3 * planning:
                return True
    return longest <= _wave_time(op, shape, slots) if suits_wave else keys <= _SHORT_KEYS


def _suits_wave(op: AttentionProblem, shape: Shape, slots: int) -> bool:
    """Whether all tiles can run at once, and are then likely to finish before those of a plan would."""
    most = min(shape.workers, _stored_rows(op, shape) // shape.rows)
    if op.num_splits == 1 or op.batch > SEARCH_WIDTH.value or not 0 < slots <= most or not op.query_tokens:
        return False
    share = _longest(op) * slots / shape.workers * (1 if op.batch == 1 else _RAGGED)
    return min(_longest(op), _wave_time(op, shape, slots)) <= _PLAN_TIME + _MERGE_TIME + share


def _wave_time(op: AttentionProblem, shape: Shape, slots: int) -> float:
    waves = slots / shape.workers
    part = 1 / (shape.workers // slots) if op.batch == 1 else waves * _RAGGED / (1 - _ROUNDING * waves)
    return _MERGE_TIME + _longest(op) * min(max(part, WAVE_KEYS.value / max(most_keys(op), 1)), 1)
