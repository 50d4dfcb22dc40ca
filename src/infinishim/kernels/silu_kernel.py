"""`silu_and_mul` as one Triton kernel. Programs share out the output's elements, whatever the length of a row."""

import triton
import triton.language as tl

from infinishim.core.platform import Platform
from infinishim.core.specs import TensorSpec
from infinishim.kernels.early_launch import await_earlier_kernels, early_launch_options, release_later_kernels
from infinishim.kernels.floats import exp, has_libdevice
from infinishim.kernels.launch import Launch, last_stride, stride_unit
from infinishim.kernels.profiles import profile_of

_THREADS = 128
_BLOCK = 2048
"""Elements that one program writes."""


def prepare(input: TensorSpec, out: TensorSpec, platform: Platform) -> Launch:
    """`input` is (rows, 2 * width) and `out` is (rows, width)."""
    rows, width = out.shape
    unit = stride_unit(input, out)
    unit = 1 if width % unit else unit
    early = early_launch_options(platform)
    return Launch(
        _silu_and_mul, (-(-rows * width // _BLOCK),), out.device,
        options={"num_warps": profile_of(platform).warps(_THREADS), **early},
        input=input, input_row=input.strides[0] // unit, input_step=last_stride(input),
        out=out, out_row=out.strides[0] // unit, out_step=last_stride(out), rows=rows, units=width // unit,
        UNIT=unit, BLOCK=_BLOCK // unit, LARGE=rows * width >= 2**31 - _BLOCK,
        LIBDEVICE=has_libdevice(platform), EARLY=bool(early),
    )  # fmt: skip


@triton.jit(do_not_specialize=("input_row", "out_row", "rows", "units"))
def _silu_and_mul(
    input: tl.tensor, input_row: tl.tensor, input_step: tl.tensor,
    out: tl.tensor, out_row: tl.tensor, out_step: tl.tensor, rows: tl.tensor, units: tl.tensor,
    UNIT: tl.constexpr, BLOCK: tl.constexpr, LARGE: tl.constexpr, LIBDEVICE: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    if LARGE:
        program = program.to(tl.int64)
    at = (program * BLOCK + tl.arange(0, BLOCK))[:, None]
    row = (at // units).to(tl.int64)
    column = (at - row * units) * UNIT + tl.arange(0, UNIT)[None, :]
    source = input + row * input_row * UNIT
    await_earlier_kernels(EARLY)
    release_later_kernels(EARLY)
    gate = tl.load(source + column * input_step, mask=row < rows).to(tl.float32)
    up = tl.load(source + (column + units * UNIT) * input_step, mask=row < rows).to(tl.float32)
    result = tl.div_rn(gate, 1 + exp(-gate, LIBDEVICE)) * up
    tl.store(out + row * out_row * UNIT + column * out_step, result.to(out.dtype.element_ty), mask=row < rows)
