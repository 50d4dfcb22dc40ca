"""Put a prefill kernel between the planner and the merge, with scratch that is bounded from metadata alone."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from infinishim.core.platform import Platform
from infinishim.kernels.attention import common
from infinishim.kernels.attention.pieces import OUTPUT, row_words
from infinishim.kernels.attention.prefill.merge import merge_split_rows
from infinishim.kernels.attention.prefill.planner import INVARIANT_KEYS, INVARIANT_PIECES, LEAST_KEYS, UNITS_AT_ONCE, plan_units
from infinishim.kernels.attention.prefill.schedule import reset_counter, schedule_words
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.early_launch import early_launch_options
from infinishim.kernels.launch import Launch, Steps, padded
from infinishim.kernels.profiles import profile_of
from infinishim.kernels.scratch import scratch_spec, with_scratch

_CACHED_BYTES = 24 << 20
"""How much of K and V the tiles in flight may share, so that they find it in the L2 cache."""
_SPARE_UNITS = 6
"""Per worker: how many units splitting may add."""
_STORED_TILES = 3
"""Per worker: how many full tiles the pieces may fill."""
_STORED_BYTES = 56 << 20
"""And the most that they may take in all."""
_UNSPLIT_KEYS = 1024
"""Up to this many keys, planning and merging take longer than splitting saves."""
_FULL = 0.85
"""One sequence with tiles for this share of the workers gains nothing from a split."""
_MANY_WAVES = 8
"""Nor does one with so many tiles for each worker."""
_SHARES = 1.4
"""Nor one in which a worker's share is this many times the longest tile."""
_PLANNING_THREADS = 256
_MERGERS = 16
"""Programs of the merge, per multiprocessor."""


class Shape(NamedTuple):
    """What the planner must know of a prefill kernel."""

    rows: int
    """In a tile."""
    keys: int
    """In a block."""
    workers: int
    """Programs that run at once."""
    draws: bool = False
    """Whether they stay, and draw their units from a counter."""


def most_keys(op: AttentionProblem) -> int:
    """Of one sequence, by its table, the pool and the caller's hint. Only speed depends on it."""
    return min(op.capacity, math.prod(op.k.shape[:-2]), op.max_k or op.capacity)


def _slots(op: AttentionProblem, rows: int) -> int:
    """The most tiles that the batch can have."""
    if op.cu_q is None:
        return op.batch * -(-op.q.shape[1] * op.group // rows) * op.kv_heads
    return (op.query_tokens * op.group + op.batch * (rows - 1)) // rows * op.kv_heads


def _allowance(op: AttentionProblem, shape: Shape, slots: int) -> tuple[int, int]:
    """The units that splitting may add, and the tokens that it may store."""
    if op.batch_invariant:  # no hint may change a result
        lone = min(op.batch, op.query_tokens) if op.cu_q is not None or op.is_decode else 0
        pieces = min(op.capacity // INVARIANT_KEYS.value + 1, INVARIANT_PIECES.value)
        return lone * -(-op.group // shape.rows) * op.kv_heads * (pieces - 1), lone * pieces * (pieces > 1)
    keys, waves = most_keys(op), slots / shape.workers
    # A lone sequence's average tile sees at least half as many keys as there are queries.
    is_even = _FULL <= waves <= 1 or waves > _MANY_WAVES or waves * op.query_tokens / 2 >= _SHARES * keys
    if op.num_splits == 1 or keys <= _UNSPLIT_KEYS or (op.batch == 1 and is_even):
        return 0, 0
    pieces = min(-(-keys // LEAST_KEYS.value), shape.workers) + 1
    rows = min(_STORED_TILES * shape.workers * shape.rows, _STORED_BYTES // (4 * row_words(op.value_dim)))
    tokens = min(op.query_tokens * pieces, rows // op.heads)
    return min(slots * pieces, _SPARE_UNITS * shape.workers) * bool(tokens), tokens


def planned(
    op: AttentionProblem, platform: Platform, shape: Shape, attend: Callable[[dict[str, Any]], Launch]
) -> Steps:
    """The launches of a prefill. `attend` builds the main one from the arguments that the kernels share.

    A batch that is not split, and whose order matters little, goes without a plan. Every kernel is compiled even
    so, so that another size compiles nothing.
    """
    slots, device, early = _slots(op, shape.rows), op.q.device, early_launch_options(platform)
    spare_units, piece_tokens = _allowance(op, shape, slots)
    cached_keys = _CACHED_BYTES // ((op.head_dim + op.value_dim) * op.k.itemsize)
    is_light = most_keys(op) <= _UNSPLIT_KEYS or (op.batch == 1 and most_keys(op) * op.kv_heads <= cached_keys)
    has_plan = bool(piece_tokens) or op.batch_invariant or (slots > shape.workers and not is_light)
    units, processors = slots + spare_units, platform.multiprocessors or 1
    size = schedule_words(op.batch, units) + piece_tokens * op.heads * row_words(op.value_dim)
    scratch = scratch_spec((size,), "float32", device, op.tensors)
    arguments = {
        **common.query_arguments(op), **common.key_arguments(op, platform), **common.score_arguments(op),
        "scratch": scratch, "most_units": units, "has_plan": int(has_plan), "EARLY": bool(early),
    }  # fmt: skip
    main = attend(arguments)
    plan = Launch(
        plan_units, (min(-(-units // UNITS_AT_ONCE.value), processors),), device,
        options={"num_warps": profile_of(platform).warps(_PLANNING_THREADS), "num_stages": 1, **early},
        **{name: value for name, value in arguments.items() if name in plan_units.arg_names},
        workers=shape.workers, slots=slots, spare_units=spare_units, piece_tokens=piece_tokens, group=op.group,
        kv_heads=op.kv_heads, rows=shape.rows, block_keys=shape.keys,
        cached_keys=cached_keys, INVARIANT=op.batch_invariant,
    )  # fmt: skip
    first = [plan] * has_plan
    if shape.draws:
        reset = Launch(reset_counter, (1,), device, options={"num_warps": 1, **early}, scratch=scratch, EARLY=bool(early))
        first = first or [reset] * (units > shape.workers)
    block_dv = min(padded(op.value_dim), 128)
    parts = -(-op.value_dim // block_dv)
    mergers = min(
        min(op.query_tokens, piece_tokens) * op.heads, -(-_MERGERS * processors // parts)
    )
    merge = Launch(
        merge_split_rows, (mergers, parts), device, options={"num_warps": 1, "num_stages": 1, **early},
        **{name: arguments[name] for name in (*OUTPUT, "scratch", "batch", "most_units", "DV", "EARLY")},
        HEADS=op.heads, BLOCK_DV=block_dv,
    )  # fmt: skip
    return with_scratch(scratch, *first, main, *[merge] * bool(piece_tokens))
