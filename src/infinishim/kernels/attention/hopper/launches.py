"""Choose the kernel's tiling and division for a call, and build its launches."""

from collections.abc import Callable
from functools import partial
from typing import Any

from infinishim.core.platform import Platform
from infinishim.kernels.attention.alternatives import with_alternatives
from infinishim.kernels.attention.common import key_arguments
from infinishim.kernels.attention.decode_launches import Line, on_line
from infinishim.kernels.attention.hopper import THIN_ROWS, is_thin
from infinishim.kernels.attention.hopper.kernel import LINE, attend_hopper
from infinishim.kernels.attention.hopper.layouts import THREADS
from infinishim.kernels.attention.hopper.tilings import TEAM_ROWS, Tiling, thin_tiling, tilings_of, width_of
from infinishim.kernels.attention.prefill.division import Division, Shape, divide, most_keys, suits_line
from infinishim.kernels.attention.prefill.launches import build_helpers, planned
from infinishim.kernels.attention.prefill.schedule import PLANNED, WAVE, WHOLE
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.early_launch import early_launch_options
from infinishim.kernels.launch import Launch, Steps

_BUFFER_BYTES = 224 * 1024
"""Shared memory for the queries and the ring."""
_REGISTERS = 512
"""For one thread of each warp group together."""
_WIDENED = 4
"""Blocks in the ring behind an inlet: the keys and values in use, and the next."""
_BRIEF_KEYS = 2000
"""Up to this many keys in a unit of work, its start and end count for more than its steps."""
_BRIEF_PIECE, _BRIEF_BULK_PIECE = 1100, 2500
"""The same for the only unit that a worker of a wave has. Bulk copies take longer to set up."""
_TALL_KEYS = 3000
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
    in_thin = partial(_along_line, op, platform, thin_tiling(op, platform))
    if op.is_decode and is_thin(op):
        return with_alternatives(op, in_thin)
    lean, brief, long = tilings_of(op)
    in_lean, in_brief, in_long = (partial(_planned, op, platform, tiling) for tiling in (lean, brief, long))
    shape = _shape(platform, brief)
    helpers = partial(build_helpers, op, platform, shape)
    if op.batch_invariant:
        return with_alternatives(op, in_long, helpers)
    along_line, division = partial(_along_line, op, platform, brief), divide(op, shape)
    if is_thin(op):
        chosen = in_thin
    elif division.way == PLANNED.value and suits_line(op, shape):
        chosen = along_line
    elif _is_long(op, shape, division, long):
        chosen = in_long
    elif division.piece_tokens or _is_sparse(op):
        chosen = in_brief
    else:
        chosen = in_lean
    alternatives: list[Callable[[], object]] = [
        in_long,
        in_lean,
        along_line if op.group <= shape.rows else in_brief,
        helpers,
    ]
    alternatives += [in_thin] if op.group <= THIN_ROWS else []
    return with_alternatives(op, chosen, *alternatives, trait=_is_matrix(op, long.keys))


def _is_sparse(op: AttentionProblem) -> bool:
    """Whether one team is enough for the average sequence."""
    return op.query_tokens * op.group <= op.batch * TEAM_ROWS


def _is_long(op: AttentionProblem, brief: Shape, division: Division, long: Tiling) -> bool:
    keys, most = most_keys(op), _BRIEF_KEYS
    if division.way == WAVE.value:
        most = (_BRIEF_BULK_PIECE if _is_matrix(op, long.keys) else _BRIEF_PIECE) * (brief.workers // division.slots)
    is_sparse = division.way == PLANNED.value and _is_sparse(op)
    if keys <= most or is_sparse or (division.way != WHOLE.value and op.most_queries * op.group <= brief.rows):
        return False
    is_tall = op.query_tokens * op.group > op.batch * brief.rows
    return long.rows == brief.rows or (is_tall and division.slots * keys >= _TALL_KEYS * brief.workers)


def _shape(platform: Platform, tiling: Tiling) -> Shape:
    return Shape(tiling.rows, tiling.keys, platform.multiprocessors, draws=True)


def _planned(op: AttentionProblem, platform: Platform, tiling: Tiling) -> Steps:
    def attend(arguments: dict[str, Any]) -> Launch:
        unused = dict.fromkeys(LINE, 0 if tiling.lined else None)
        return _attend(op, platform, tiling, min(arguments["most_units"], platform.multiprocessors), arguments | unused)

    return planned(op, platform, _shape(platform, tiling), attend)


def _along_line(op: AttentionProblem, platform: Platform, tiling: Tiling) -> Steps:
    workers = max(1, platform.multiprocessors * tiling.residents // op.kv_heads)
    others = {**key_arguments(op, platform), "most_units": 0, "way": 0, "leads": 0, "workers": workers}
    line = Line(tiling.rows // op.group, tiling.keys, workers, gap=1 if tiling.is_thin else 2)
    return on_line(
        op, platform, line, lambda given: _attend(op, platform, tiling, workers * op.kv_heads, given | others)
    )


def _attend(
    op: AttentionProblem, platform: Platform, tiling: Tiling, programs: int, arguments: dict[str, Any]
) -> Launch:
    stages, inlets = _ring_sizes(op, tiling)
    groups = (1 + (inlets > 0) + tiling.teams) * tiling.residents
    options = {"num_warps": THREADS.value // 32, "maxnreg": _REGISTERS // max(groups, 3) // 8 * 8}
    return Launch(
        attend_hopper, (programs,), op.q.device, options=options | early_launch_options(platform),
        **{name: value for name, value in arguments.items() if name in attend_hopper.arg_names},
        WIDTH=width_of(op), HEIGHT=tiling.height, KEYS=tiling.keys, STAGES=stages, INLETS=inlets, TEAMS=tiling.teams,
        HELD=tiling.held, BULK=tiling.bulk and _is_matrix(op, tiling.keys), STAGED=tiling.staged,
        NEAR=tiling.near, REGISTERS=tiling.registers, LEAN=tiling.lean,
    )  # fmt: skip


def _ring_sizes(op: AttentionProblem, tiling: Tiling) -> tuple[int, int]:
    """Blocks in the ring, and in the inlet ahead of it."""
    width = width_of(op)
    if tiling.is_thin:  # A thin team has buffers for two copies each of its queries and its weights.
        room = _BUFFER_BYTES // tiling.residents - 4 * tiling.height * (width + tiling.keys)
        return room // (tiling.keys * width * op.k.itemsize), 0
    stages = (_BUFFER_BYTES // (2 * width) - tiling.rows) // tiling.keys
    widened = max(_WIDENED, min(stages // 2, 6)) if op.k.itemsize == 1 else stages
    return widened, 2 * (stages - widened)
