"""Legacy activations, softmaxes, copies and convolution. Each writes `out`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from infinishim.dispatch.arguments import REQUIRED
from infinishim.routing.operators.simple import (
    CAUSAL_SOFTMAX_INFINILM,
    CONV_INFINILM,
    GELU_INFINILM,
    GELUTANH_INFINILM,
    REARRANGE_INFINILM,
    RELU_INFINILM,
    SCALED_SOFTMAX_INFINILM,
    SIGMOID_INFINILM,
    SILU_AND_MUL_INFINILM,
    SOFTMAX_INFINILM,
    ZEROS_INFINILM,
)


def gelu_infinilm(
    input: Tensor, approximate: str, out: Tensor, *, stream: int | None = None, implementation_index: int | None = None
) -> None:
    """The exact GELU. `approximate` is "none" or ""."""
    GELU_INFINILM.call((input, approximate, out), stream, implementation_index)


def gelutanh_infinilm(
    input: Tensor, out: Tensor, *, stream: int | None = None, implementation_index: int | None = None
) -> None:
    """GELU in its tanh form."""
    GELUTANH_INFINILM.call((input, out), stream, implementation_index)


def relu_infinilm(
    input: Tensor, out: Tensor, *, stream: int | None = None, implementation_index: int | None = None
) -> None:
    """`max(input, 0)`, keeping NaN."""
    RELU_INFINILM.call((input, out), stream, implementation_index)


def sigmoid_infinilm(
    input: Tensor, out: Tensor, *, stream: int | None = None, implementation_index: int | None = None
) -> None:
    """`1 / (1 + exp(-input))`."""
    SIGMOID_INFINILM.call((input, out), stream, implementation_index)


def silu_and_mul_infinilm(
    input: Tensor, out: Tensor, *, stream: int | None = None, implementation_index: int | None = None
) -> None:
    """SiLU of the first half of the last axis, times the second half."""
    SILU_AND_MUL_INFINILM.call((input, out), stream, implementation_index)


def softmax_infinilm(
    input: Tensor,
    dim: int,
    dtype: torch.dtype | None = None,
    out: Tensor = REQUIRED,
    *,
    stream: int | None = None,
    implementation_index: int | None = None,
) -> None:
    """Softmax along `dim`. `dtype` is None or that of `out`."""
    SOFTMAX_INFINILM.call((input, dim, dtype, out), stream, implementation_index)


def scaled_softmax_infinilm(
    input: Tensor, scale: float, out: Tensor, *, stream: int | None = None, implementation_index: int | None = None
) -> None:
    """Softmax of each row of `scale * input`, which is 2-D."""
    SCALED_SOFTMAX_INFINILM.call((input, scale, out), stream, implementation_index)


def causal_softmax_infinilm(
    input: Tensor, out: Tensor, *, stream: int | None = None, implementation_index: int | None = None
) -> None:
    """Softmax of (..., queries, keys), where the last query sees all keys and each before it one fewer."""
    CAUSAL_SOFTMAX_INFINILM.call((input, out), stream, implementation_index)


def rearrange_infinilm(
    input: Tensor, out: Tensor, *, stream: int | None = None, implementation_index: int | None = None
) -> None:
    """Copy `input` into an `out` of the same shape and any strides."""
    REARRANGE_INFINILM.call((input, out), stream, implementation_index)


def zeros_infinilm(
    input: Tensor, out: Tensor, *, stream: int | None = None, implementation_index: int | None = None
) -> None:
    """Zero `out`, which has the shape and dtype of `input`."""
    ZEROS_INFINILM.call((input, out), stream, implementation_index)


def conv_infinilm(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    padding: Sequence[int] = REQUIRED,
    stride: Sequence[int] = REQUIRED,
    dilation: Sequence[int] = REQUIRED,
    groups: int = REQUIRED,
    out: Tensor = REQUIRED,
    *,
    stream: int | None = None,
    implementation_index: int | None = None,
) -> None:
    """Convolve over 1 to 3 spatial axes. `padding` comes before `stride`."""
    args = input, weight, bias, padding, stride, dilation, groups, out
    CONV_INFINILM.call(args, stream, implementation_index)
