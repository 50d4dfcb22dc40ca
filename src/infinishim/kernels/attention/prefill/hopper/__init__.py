"""The prefill kernel for Hopper GPUs, in Gluon.

One program stays on each multiprocessor. One warp group finds its tiles and loads their inputs, while the others
compute. For a cache of 8 bits, one more turns the keys and values into the queries' type.
"""

from functools import partial
from typing import Any

from infinishim.core.platform import Platform
from infinishim.kernels.attention.alternatives import with_alternatives
from infinishim.kernels.attention.common import key_arguments
from infinishim.kernels.attention.decode_launches import Line, on_line
from infinishim.kernels.attention.prefill.division import (
    Division,
    Shape,
    divide,
    leaves_workers_idle,
    most_keys,
    suits_line,
)
from infinishim.kernels.attention.prefill.hopper.kernel import LINE, prefill_hopper
from infinishim.kernels.attention.prefill.hopper.shared import ROWS, THREADS
from infinishim.kernels.attention.prefill.hopper.tilings import Tiling, tilings_of
from infinishim.kernels.attention.prefill.launches import build_helpers, planned
from infinishim.kernels.attention.prefill.tiles import width_of
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.early_launch import early_launch_options
from infinishim.kernels.launch import Launch, Steps

_BUFFER_BYTES = 224 * 1024
"""Shared memory for the queries and the ring."""
_REGISTERS = 512
"""For one thread of each warp group together."""
_WIDENED = 4
"""Blocks in the ring behind an inlet: the keys and values in use, and the next."""
_BRIEF_KEYS = 1024
"""Up to this many keys in a unit of work, its start and end count for more than its steps."""
_TALL_KEYS = 8192
"""With fewer keys than this for each worker, taller tiles lose more in the last wave than they gain."""


def _is_matrix(op: AttentionProblem, keys: int) -> bool:
    """Whether the tensor memory accelerator can read the caches, with each block of `keys` in one page."""
    for cache in (op.k, op.v):
        page, slot, head = (0, *cache.strides)[-4:-1]
        if not (op.table and cache.shape[-1] == width_of(op) <= slot and page % slot == 0):
            return False
        rows = cache.extent // (slot * cache.itemsize)
        if (head % slot and head * (op.kv_heads - 1) + width_of(op) > slot) or rows >= 2**31 - 1:
            return False
    return op.k.shape[1] % keys == 0


def prepare(op: AttentionProblem, platform: Platform) -> Steps:
    """The launches for an `op` that suits the kernel."""
    lean, brief, long = tilings_of(op)
    in_lean, in_brief, in_long = (partial(_planned, op, platform, tiling) for tiling in (lean, brief, long))
    shape = _shape(platform, brief)
    helpers = partial(build_helpers, op, platform, shape)
    if op.batch_invariant:
        return with_alternatives(op, in_long, helpers)
    along_line, division = partial(_along_line, op, platform, brief), divide(op, shape)
    if (not division.pieces or leaves_workers_idle(op, shape, division)) and suits_line(op, shape):
        chosen = along_line
    elif _is_long(op, shape, division, long):
        chosen = in_long
    elif division.piece_tokens or op.query_tokens * op.group <= op.batch * ROWS.value:
        chosen = in_brief
    else:
        chosen = in_lean
    alternatives = in_long, in_lean, along_line if op.group <= shape.rows else in_brief, helpers
    return with_alternatives(op, chosen, *alternatives, trait=_is_matrix(op, long.keys))


def _is_long(op: AttentionProblem, brief: Shape, division: Division, long: Tiling) -> bool:
    keys = most_keys(op)
    if keys <= _BRIEF_KEYS * max(division.pieces, 1) or op.most_queries * op.group <= brief.rows:
        return False
    return long.rows == brief.rows or division.slots * keys >= _TALL_KEYS * brief.workers


def _shape(platform: Platform, tiling: Tiling) -> Shape:
    return Shape(tiling.rows, tiling.keys, platform.multiprocessors, draws=True)


def _planned(op: AttentionProblem, platform: Platform, tiling: Tiling) -> Steps:
    def attend(arguments: dict[str, Any]) -> Launch:
        unused = dict.fromkeys(LINE, 0 if tiling.lined else None)
        return _attend(op, platform, tiling, min(arguments["most_units"], platform.multiprocessors), arguments | unused)

    return planned(op, platform, _shape(platform, tiling), attend)


def _along_line(op: AttentionProblem, platform: Platform, tiling: Tiling) -> Steps:
    workers = max(1, platform.multiprocessors // op.kv_heads)
    others = {**key_arguments(op, platform), "most_units": 0, "even_pieces": 0, "workers": workers}
    line = Line(tiling.rows // op.group, tiling.keys, workers)
    return on_line(
        op, platform, line, lambda given: _attend(op, platform, tiling, workers * op.kv_heads, given | others)
    )


def _attend(
    op: AttentionProblem, platform: Platform, tiling: Tiling, programs: int, arguments: dict[str, Any]
) -> Launch:
    width, coded = width_of(op), op.k.itemsize == 1
    stages = (_BUFFER_BYTES // (2 * width) - tiling.rows) // tiling.keys
    widened = max(_WIDENED, min(stages // 2, 6))
    options = {"num_warps": THREADS.value // 32, "maxnreg": _REGISTERS // (1 + coded + tiling.teams) // 8 * 8}
    return Launch(
        prefill_hopper, (programs,), op.q.device, options=options | early_launch_options(platform),
        **{name: value for name, value in arguments.items() if name in prefill_hopper.arg_names},
        WIDTH=width, KEYS=tiling.keys, STAGES=widened if coded else stages, INLETS=2 * (stages - widened) * coded,
        TEAMS=tiling.teams, HELD=tiling.held, BULK=tiling.bulk and _is_matrix(op, tiling.keys), STAGED=tiling.staged,
        REGISTERS=tiling.registers, LEAN=tiling.lean,
    )  # fmt: skip
