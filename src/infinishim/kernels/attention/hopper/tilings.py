"""The shapes of tile that the kernel is compiled for."""

from typing import NamedTuple

from infinishim.core.platform import Platform
from infinishim.kernels.attention.hopper import THIN_ROWS
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.launch import TRITON_VERSION, padded

TEAM_ROWS = 64
"""Rows of a product on the tensor cores, and of a full tile for each team, or computing warp group."""

_THIN_BLOCK, _THIN_SCORES = 16384, 2048
"""The most elements in a block of a thin tiling and, in half precision, among its scores."""
_IDLE = 0.15
"""The share of multiprocessors that may go without a program, since each KV head has equally many."""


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
    height: int = TEAM_ROWS
    """Rows for each team. With fewer, the tiling is thin."""
    residents: int = 1
    """Programs per multiprocessor."""
    near: int = 1
    """Neighbouring keys that a warp copies at once. With two, it reads fewer lines of the L2 cache in part."""

    @property
    def rows(self) -> int:
        return self.teams * self.height

    @property
    def is_thin(self) -> bool:
        return self.height < TEAM_ROWS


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


def width_of(op: AttentionProblem) -> int:
    """The columns that the kernel gives a head."""
    return padded(max(op.head_dim, op.value_dim), 64)


def is_cramped(op: AttentionProblem) -> bool:
    """Whether the kernel needs smaller tiles: Triton 3.9's assembler spills its registers for heads of 128."""
    return TRITON_VERSION >= (3, 9) and width_of(op) == 128 and op.k.itemsize == 2


def thin_tiling(op: AttentionProblem, platform: Platform) -> Tiling:
    """Two programs share a multiprocessor if many would be idle otherwise, and for 8 bits, to hide their waits."""
    height, width = padded(op.group, THIN_ROWS // 2) if op.is_decode else THIN_ROWS, width_of(op)
    keys = _THIN_BLOCK // width
    if op.k.itemsize == 1:
        residents, near = 2, 2 if op.head_dim == width == 64 else 1
    else:
        is_uneven = platform.multiprocessors % op.kv_heads > _IDLE * platform.multiprocessors and width < 256
        keys, residents = (keys // 2, 2) if is_uneven else (min(keys, _THIN_SCORES // height), 1)
        near = 2 if op.head_dim % 64 and width < 256 else 1
    registers = 232 if residents == 1 else 200
    return Tiling(keys, False, registers, teams=1, lined=True, height=height, residents=residents, near=near)


def tilings_of(op: AttentionProblem) -> tuple[Tiling, Tiling, Tiling]:
    """The lean one, the brief one and the long one."""
    width = width_of(op)
    if op.k.itemsize == 1:
        return _CODED_TILINGS[width], _CODED_TILINGS[width], _CODED_TILINGS[width]
    brief, long = _TILINGS[width]
    return _LEAN_TILINGS.get(width, brief), brief, brief._replace(bulk=True, lined=False) if is_cramped(op) else long
