"""The prefill kernel for Hopper GPUs, in Gluon.

One program stays on each multiprocessor. One warp group finds its tiles and loads their inputs, while the others
compute. For a cache of 8 bits, one more turns the keys and values into the queries' type.
"""

from functools import partial
from typing import Any, NamedTuple

from infinishim.core.platform import Platform
from infinishim.kernels.attention.alternatives import with_alternatives
from infinishim.kernels.attention.common import key_arguments
from infinishim.kernels.attention.decode_launches import Line, on_line
from infinishim.kernels.attention.prefill.division import Shape, divide, most_keys, suits_line
from infinishim.kernels.attention.prefill.hopper.kernel import LINE, prefill_hopper
from infinishim.kernels.attention.prefill.hopper.shared import ROWS, THREADS
from infinishim.kernels.attention.prefill.launches import build_helpers, planned
from infinishim.kernels.attention.prefill.tiles import is_cramped
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.early_launch import early_launch_options
from infinishim.kernels.launch import Launch, Steps, padded

_BUFFER_BYTES = 224 * 1024
"""Shared memory for the queries and the ring."""
_REGISTERS = 512
"""For one thread of each warp group together."""
_WIDENED = 4
"""Blocks in the ring behind an inlet: the keys and values in use, and the next."""
_BRIEF_KEYS = 1024
"""Up to this many keys in a unit of work, its start and end count for more than its steps."""


class Tiling(NamedTuple):
    keys: int
    """In a block."""
    bulk: bool
    """Whether whole blocks come by the tensor memory accelerator, where the cache allows."""
    registers: int = 216
    """Per computing thread, once the loader has given up what it does not need."""
    staged: bool = False
    """Whether results pass through shared memory."""
    held: bool = True
    """Whether queries stay in registers."""
    teams: int = 2
    """Warp groups that compute."""
    lined: bool = False
    """Whether it can also work along decode's line."""

    @property
    def rows(self) -> int:
        return self.teams * ROWS.value


_TILINGS = {
    64: (Tiling(128, False, staged=True, lined=True), Tiling(128, True, 160, held=False, teams=3)),
    128: (Tiling(64, False, staged=True, lined=True), Tiling(128, True, 232)),
    256: (Tiling(64, False, held=False, lined=True), Tiling(64, True, held=False)),
}
"""By the heads' width: for brief units of work, and for long ones."""
_CODED_TILINGS = {
    64: Tiling(128, True, 200, staged=True, lined=True),
    128: Tiling(64, True, 200, staged=True, lined=True),
    256: Tiling(64, True, 256, held=False, teams=1, lined=True),
}
"""For caches of 8 bits, where one more warp group needs registers."""


def _width(op: AttentionProblem) -> int:
    return padded(max(op.head_dim, op.value_dim), 64)


def _is_matrix(op: AttentionProblem, keys: int) -> bool:
    """Whether the tensor memory accelerator can read the caches, with each block of `keys` in one page."""
    for cache in (op.k, op.v):
        page, slot, head = (0, *cache.strides)[-4:-1]
        if not (op.table and cache.shape[-1] == _width(op) <= slot and page % slot == 0):
            return False
        if (head % slot and head * (op.kv_heads - 1) + _width(op) > slot) or cache.extent >= 2**32 * slot - 2 * slot:
            return False
    return op.k.shape[1] % keys == 0


def prepare(op: AttentionProblem, platform: Platform) -> Steps:
    """The launches for an `op` that suits the kernel."""
    brief, long = (_CODED_TILINGS[_width(op)],) * 2 if op.k.itemsize == 1 else _TILINGS[_width(op)]
    if is_cramped(op) and op.k.itemsize == 2:
        long = brief._replace(bulk=True, lined=False)
    shape = _shape(platform, brief)
    in_brief, in_long = partial(_planned, op, platform, brief), partial(_planned, op, platform, long)
    helpers = partial(build_helpers, op, platform, shape)
    if op.batch_invariant:
        return with_alternatives(op, in_long, helpers)
    along_line = partial(_along_line, op, platform, brief)
    pieces = divide(op, shape).pieces
    if not pieces and suits_line(op, shape):
        chosen = along_line
    elif most_keys(op) <= _BRIEF_KEYS * max(pieces, 1) or op.most_queries * op.group <= brief.rows:
        chosen = in_brief
    else:
        chosen = in_long
    return with_alternatives(op, chosen, in_long, along_line if op.group <= brief.rows else in_brief, helpers)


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
    width, coded = _width(op), op.k.itemsize == 1
    stages = (_BUFFER_BYTES // (2 * width) - tiling.rows) // tiling.keys
    widened = max(_WIDENED, min(stages // 2, 6))
    options = {"num_warps": THREADS.value // 32, "maxnreg": _REGISTERS // (1 + coded + tiling.teams) // 8 * 8}
    return Launch(
        prefill_hopper, (programs,), op.q.device, options=options | early_launch_options(platform),
        **{name: value for name, value in arguments.items() if name in prefill_hopper.arg_names},
        WIDTH=width, KEYS=tiling.keys, STAGES=widened if coded else stages, INLETS=2 * (stages - widened) * coded,
        TEAMS=tiling.teams, HELD=tiling.held, BULK=tiling.bulk and _is_matrix(op, tiling.keys), STAGED=tiling.staged,
        REGISTERS=tiling.registers,
    )  # fmt: skip
