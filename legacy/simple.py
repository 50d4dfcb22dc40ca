"""Legacy activations, softmaxes, copies and convolution. Each writes `out`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from infinishim.dispatch.arguments import REQUIRED
from infinishim.legacy.contracts import simple
from infinishim.legacy.operator import legacy_dispatcher

_GELU = legacy_dispatcher(simple.gelu)
_GELUTANH = legacy_dispatcher(simple.gelutanh)
_RELU = legacy_dispatcher(simple.relu)
_SIGMOID = legacy_dispatcher(simple.sigmoid)
_SILU_AND_MUL = legacy_dispatcher(simple.silu_and_mul)
_SOFTMAX = legacy_dispatcher(simple.softmax)
_SCALED_SOFTMAX = legacy_dispatcher(simple.scaled_softmax)
_CAUSAL_SOFTMAX = legacy_dispatcher(simple.causal_softmax)
_REARRANGE = legacy_dispatcher(simple.rearrange)
_ZEROS = legacy_dispatcher(simple.zeros)
_CONV = legacy_dispatcher(simple.conv)


def gelu_infinilm(input: Tensor, approximate: str, out: Tensor) -> None:
    """The exact GELU. `approximate` is "none" or ""."""
    _GELU.call((input, approximate, out))


def gelutanh_infinilm(input: Tensor, out: Tensor) -> None:
    """GELU in its tanh form."""
    _GELUTANH.call((input, out))


def relu_infinilm(input: Tensor, out: Tensor) -> None:
    """`max(input, 0)`, keeping NaN."""
    _RELU.call((input, out))


def sigmoid_infinilm(input: Tensor, out: Tensor) -> None:
    """`1 / (1 + exp(-input))`."""
    _SIGMOID.call((input, out))


def silu_and_mul_infinilm(input: Tensor, out: Tensor) -> None:
    """SiLU of the first half of the last axis, times the second half."""
    _SILU_AND_MUL.call((input, out))


def softmax_infinilm(input: Tensor, dim: int, dtype: torch.dtype | None = None, out: Tensor = REQUIRED) -> None:
    """Softmax along `dim`. `dtype` is None or that of `out`."""
    _SOFTMAX.call((input, dim, dtype, out))


def scaled_softmax_infinilm(input: Tensor, scale: float, out: Tensor) -> None:
    """Softmax of each row of `scale * input`, which is 2-D."""
    _SCALED_SOFTMAX.call((input, scale, out))


def causal_softmax_infinilm(input: Tensor, out: Tensor) -> None:
    """Softmax of (..., queries, keys), where the last query sees all keys and each before it one fewer."""
    _CAUSAL_SOFTMAX.call((input, out))


def rearrange_infinilm(input: Tensor, out: Tensor) -> None:
    """Copy `input` into an `out` of the same shape and any strides."""
    _REARRANGE.call((input, out))


def zeros_infinilm(input: Tensor, out: Tensor) -> None:
    """Zero `out`, which has the shape and dtype of `input`."""
    _ZEROS.call((input, out))


def conv_infinilm(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    padding: Sequence[int] = REQUIRED,
    stride: Sequence[int] = REQUIRED,
    dilation: Sequence[int] = REQUIRED,
    groups: int = REQUIRED,
    out: Tensor = REQUIRED,
) -> None:
    """Convolve over 1 to 3 spatial axes. `padding` comes before `stride`."""
    _CONV.call((input, weight, bias, padding, stride, dilation, groups, out))
