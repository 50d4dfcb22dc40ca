"""How tiles are spread over a warp group's threads, and laid out in shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from infinishim.kernels.attention.hopper.tilings import TEAM_ROWS

ROWS = gl.constexpr(TEAM_ROWS)
THREADS = gl.constexpr(128)
"""Threads in a warp group."""
UNIT = gl.constexpr(8)
"""Queries' elements in 16 bytes: what a thread copies at once, and the unit of every outer stride."""


@gluon.constexpr_function
def block_layout(dtype: gl.dtype, width: int) -> gl.NVMMASharedLayout:
    bits = dtype.primitive_bitwidth
    return gl.NVMMASharedLayout(swizzle_byte_width=min(128, width * bits // 8), element_bitwidth=bits, rank=2)


@gluon.constexpr_function
def copy_layout(run: int, width: int, unit: int = UNIT.value) -> gl.BlockedLayout:
    """Each thread has `unit` elements in each of `run` consecutive rows."""
    across = width // unit
    return gl.BlockedLayout([run, unit], [32 // across, across], [4, 1], [1, 0])


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.constexpr_function
def operand_layout(columns: int) -> gl.DotOperandLayout:
    """That of the left operand, in registers, of a product with so many columns."""
    return gl.DotOperandLayout(0, product_layout(columns), k_width=2)


@gluon.constexpr_function
def sector_layout(width: int) -> gl.DistributedLinearLayout:
    """A product's layout after one exchange between threads: the four of a row then hold 32 consecutive bytes."""
    registers = [[0, 1], [0, 2], [8, 0]] + [[0, step] for step in (16, 32, 64, 128) if step < width]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [ROWS.value, width])
