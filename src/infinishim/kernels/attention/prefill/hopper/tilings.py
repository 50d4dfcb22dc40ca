"""The shapes of tile that the kernel is compiled for."""

from typing import NamedTuple

from infinishim.kernels.attention.prefill.hopper.shared import ROWS
from infinishim.kernels.attention.prefill.tiles import is_cramped, width_of
from infinishim.kernels.attention.problem import AttentionProblem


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
    lean: bool = False
    """Whether it does without splits, which shortens a tile's end. It needs blocks that come by rows."""

    @property
    def rows(self) -> int:
        return self.teams * ROWS.value


_TILINGS = {
    64: (Tiling(128, False, staged=True, lined=True), Tiling(128, True, 160, held=False, teams=3)),
    128: (Tiling(64, False, staged=True, lined=True), Tiling(128, True, 232)),
    256: (Tiling(64, False, held=False, lined=True), Tiling(64, True, held=False)),
}
"""By the heads' width: for brief units of work, and for long ones."""
_LEAN_TILINGS = {64: Tiling(128, False, staged=True, lean=True), 128: Tiling(64, False, staged=True, lean=True)}
"""For brief units that are not split, and mostly fill their tiles."""
_CODED_TILINGS = {
    64: Tiling(128, True, 200, staged=True, lined=True),
    128: Tiling(64, True, 200, staged=True, lined=True),
    256: Tiling(64, True, 256, held=False, teams=1, lined=True),
}
"""For caches of 8 bits, where one more warp group needs registers."""


def tilings_of(op: AttentionProblem) -> tuple[Tiling, Tiling, Tiling]:
    """The lean one, the brief one and the long one."""
    width = width_of(op)
    if op.k.itemsize == 1:
        return _CODED_TILINGS[width], _CODED_TILINGS[width], _CODED_TILINGS[width]
    brief, long = _TILINGS[width]
    return _LEAN_TILINGS.get(width, brief), brief, brief._replace(bulk=True, lined=False) if is_cramped(op) else long
