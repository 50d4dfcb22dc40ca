"""Canonical activations, softmaxes, copies and convolution. Each writes `out`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from infinishim.dispatch.arguments import REQUIRED
from infinishim.routing.operators.simple import (
    CAUSAL_SOFTMAX,
    CONVOLUTION,
    COPY,
    FILL,
    GELU,
    RELU,
    SCALED_SOFTMAX,
    SIGMOID,
    SILU_AND_MUL,
    SOFTMAX,
)


def gelu(
    input: Tensor, approximate: str, out: Tensor, *, stream: int | None = None, implementation_index: int | None = None
) -> None:
    """GELU. `approximate` is "none" or "tanh"."""
    GELU.call((input, approximate, out), stream, implementation_index)


def relu(input: Tensor, out: Tensor, *, stream: int | None = None, implementation_index: int | None = None) -> None:
    """`max(input, 0)`, keeping NaN."""
    RELU.call((input, out), stream, implementation_index)


def sigmoid(input: Tensor, out: Tensor, *, stream: int | None = None, implementation_index: int | None = None) -> None:
    """`1 / (1 + exp(-input))`."""
    SIGMOID.call((input, out), stream, implementation_index)


def silu_and_mul(
    input: Tensor, out: Tensor, *, stream: int | None = None, implementation_index: int | None = None
) -> None:
    """SiLU of the first half of the last axis, times the second half."""
    SILU_AND_MUL.call((input, out), stream, implementation_index)


def softmax(
    input: Tensor,
    dim: int,
    dtype: torch.dtype | None = None,
    out: Tensor = REQUIRED,
    *,
    stream: int | None = None,
    implementation_index: int | None = None,
) -> None:
    """Softmax along `dim`. `dtype` is None or that of `out`."""
    SOFTMAX.call((input, dim, dtype, out), stream, implementation_index)


def scaled_softmax(
    input: Tensor, scale: float, out: Tensor, *, stream: int | None = None, implementation_index: int | None = None
) -> None:
    """Softmax of each row of `scale * input`, which is 2-D."""
    SCALED_SOFTMAX.call((input, scale, out), stream, implementation_index)


def causal_softmax(
    input: Tensor, out: Tensor, *, stream: int | None = None, implementation_index: int | None = None
) -> None:
    """Softmax of (..., queries, keys), where the last query sees all keys and each before it one fewer."""
    CAUSAL_SOFTMAX.call((input, out), stream, implementation_index)


def copy(
    src: Tensor, non_blocking: bool, out: Tensor, *, stream: int | None = None, implementation_index: int | None = None
) -> None:
    """Copy `src`, which broadcasts, into `out`."""
    COPY.call((src, non_blocking, out), stream, implementation_index)


def fill(
    input: Tensor, value: float, out: Tensor, *, stream: int | None = None, implementation_index: int | None = None
) -> None:
    """Set `out`, which has the shape and dtype of `input`, to `value`."""
    FILL.call((input, value, out), stream, implementation_index)


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = REQUIRED,
    padding: Sequence[int] = REQUIRED,
    dilation: Sequence[int] = REQUIRED,
    transposed: bool = REQUIRED,
    output_padding: Sequence[int] = REQUIRED,
    groups: int = REQUIRED,
    out: Tensor = REQUIRED,
    *,
    stream: int | None = None,
    implementation_index: int | None = None,
) -> None:
    """Convolve over 1 to 3 spatial axes. `transposed` must be false, and `output_padding` zeros."""
    args = input, weight, bias, stride, padding, dilation, transposed, output_padding, groups, out
    CONVOLUTION.call(args, stream, implementation_index)
