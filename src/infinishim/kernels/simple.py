"""Activations, softmaxes and copies, in torch. A function with a contract's annotations serves both APIs.

Half precision is computed in float32 and rounded once.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from infinishim.core.call import LiveValue
from infinishim.core.expect import MODEL_DTYPES, expect, expect_dtype, expect_one_dtype, expect_writable
from infinishim.core.operation import TritonOperation
from infinishim.core.platform import Platform
from infinishim.core.signature import DType, Input, Output, OutputOrInput
from infinishim.core.specs import TensorSpec
from infinishim.core.views import Runner
from infinishim.kernels.torch_call import FLOAT_DTYPES, TorchCall, widened


def _expect_output(out: TensorSpec, shape: tuple[int, ...]) -> None:
    expect(out.shape == shape, f"the shape of {out.name}", out.shape, str(shape))
    expect_writable(out)


def _same_shape(
    function: Callable[..., object],
    input: TensorSpec,
    out: TensorSpec,
    *options: Any,
    dtypes: Sequence[str] = FLOAT_DTYPES,
    direct: bool = False,
) -> TorchCall:
    """`function(input, *options, out)`, for an `out` of the input's shape and dtype."""
    expect_one_dtype(dtypes, input, out)
    _expect_output(out, input.shape)
    return TorchCall(function, (input, *options), out, direct)


def gelu(input: TensorSpec, approximate: str, out: TensorSpec) -> TorchCall:
    # On a CPU, torch hands a contiguous input to oneDNN, which does not honour every layout of `out`.
    if out.device == "cpu" and not out.is_contiguous:
        return _same_shape(lambda x, y: y.copy_(functional.gelu(x, approximate=approximate)), input, out)
    write = torch.ops.aten.gelu.out
    return _same_shape(lambda x, y: write(x, approximate=approximate, out=y), input, out, direct=True)


def relu(input: Input, out: OutputOrInput) -> TorchCall:
    dtypes = (*FLOAT_DTYPES, "int8", "int16", "int32", "int64", "uint8")
    # This is how torch defines relu, so NaNs and the signs of zeros agree.
    return _same_shape(lambda x, y: torch.clamp_min(x, 0, out=y), input, out, dtypes=dtypes, direct=True)


def sigmoid(input: Input, out: OutputOrInput) -> TorchCall:
    return _same_shape(lambda x, y: torch.sigmoid(x, out=y), input, out, direct=True)


def _as_rows(spec: TensorSpec) -> TensorSpec | None:
    """The 2-D view with all the leading axes as one, if their strides allow it."""
    axes = [(size, stride) for size, stride in zip(spec.shape[:-1], spec.strides, strict=False) if size != 1]
    if any(outer != size * stride for (_, outer), (size, stride) in itertools.pairwise(axes)):
        return None
    return spec.as_strided((math.prod(spec.shape[:-1]), spec.shape[-1]), (axes[-1][1] if axes else 0, spec.strides[-1]))


class SiluAndMul(TorchCall, TritonOperation):
    """A call of `silu_and_mul` that the kernel takes: both tensors can be viewed as rows."""

    def prepare_triton(self, platform: Platform) -> Runner:
        from infinishim.kernels.silu_kernel import prepare

        input, out = filter(None, map(_as_rows, (*self.operands, self.out)))
        return prepare(input, out, platform)


def silu_and_mul(input: Input, out: Output) -> TorchCall:
    def run(input: Tensor, out: Tensor) -> None:
        gate, up = input.chunk(2, -1)
        torch.mul(functional.silu(widened(gate)), up, out=out)

    even = input.ndim and input.shape[-1] % 2 == 0
    expect(even, f"the shape of {input.name}", input.shape, "a last axis of even size")
    expect_one_dtype(FLOAT_DTYPES, input, out)
    _expect_output(out, (*input.shape[:-1], input.shape[-1] // 2))
    fused = input.dtype in MODEL_DTYPES and _as_rows(input) and _as_rows(out)
    return (SiluAndMul if fused else TorchCall)(run, (input,), out)


def softmax(input: Input, dim: int, dtype: DType | None, out: OutputOrInput) -> TorchCall:
    axes = max(input.ndim, 1)
    expect(-axes <= dim < axes, "dim", dim, f"{-axes} to {axes - 1}")
    expect(dtype in (None, out.dtype), "dtype", dtype, f"None or {out.name}'s {out.dtype}")
    expect_one_dtype(FLOAT_DTYPES, input, None if dtype else out)
    expect_dtype(FLOAT_DTYPES, out)
    _expect_output(out, input.shape)
    return TorchCall(lambda x, y: y.copy_(x.softmax(dim, dtype=y.dtype)), (input,), out)


def scaled_softmax(input: Input, scale: float, out: OutputOrInput) -> TorchCall:
    expect(input.ndim == 2, f"the shape of {input.name}", input.shape, "2-D (rows, columns)")
    expect(math.isfinite(scale), "scale", scale, "a finite number")
    return _same_shape(lambda x, y: y.copy_((widened(x) * scale).softmax(-1)), input, out)


def causal_softmax(input: Input, out: OutputOrInput) -> TorchCall:
    def run(input: Tensor, out: Tensor) -> None:
        queries, keys = input.shape[-2:]
        ahead = input.new_ones((queries, keys), dtype=torch.bool).triu_(keys - queries + 1)
        out.copy_(input.masked_fill(ahead, -math.inf).softmax(-1))

    fits = input.ndim >= 2 and input.shape[-2] <= input.shape[-1]
    expect(fits, f"the shape of {input.name}", input.shape, "(..., queries, keys) with queries <= keys")
    return _same_shape(run, input, out)


def copy(source: TensorSpec, out: TensorSpec, *, broadcasts: bool) -> TorchCall:
    expect_one_dtype((source.dtype,), source, out)
    sizes = zip(reversed(source.shape), reversed(out.shape), strict=False)
    fits = source.ndim <= out.ndim and all(size in (1, wanted) for size, wanted in sizes)
    expect(fits or not broadcasts, f"the shape of {source.name}", source.shape, f"to broadcast to {out.shape}")
    _expect_output(out, out.shape if broadcasts else source.shape)
    return TorchCall(lambda x, y: y.copy_(x), (source,), out, direct=True)


def fill(input: TensorSpec, value: LiveValue | None, out: TensorSpec) -> TorchCall:
    """`out` becomes `value`, or zeros for None. `input` only gives the shape and dtype."""

    def run(input: Tensor, value: float | None, out: Tensor) -> None:
        if value is None:
            out.zero_()
        else:  # `fill_` alone refuses a value that the cast would wrap, or round to infinity
            out.fill_(torch.tensor(value, dtype=torch.float64, device="cpu").to(out.dtype).item())

    return _same_shape(run, input, out, value, dtypes=(input.dtype,), direct=True)
