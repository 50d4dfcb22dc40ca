"""Canonical activations, softmaxes, copies and convolution."""

from infinishim.core.expect import expect
from infinishim.core.signature import Input, Ints, LiveFloat, Output, OutputOrInput, Written
from infinishim.kernels import simple
from infinishim.kernels.convolution import convolve
from infinishim.kernels.simple import causal_softmax, relu, scaled_softmax, sigmoid, silu_and_mul, softmax
from infinishim.kernels.torch_call import TorchCall

__all__ = [
    "causal_softmax", "convolution", "copy", "fill", "gelu", "relu", "scaled_softmax", "sigmoid",
    "silu_and_mul", "softmax",
]  # fmt: skip


def gelu(input: Input, approximate: str, out: OutputOrInput) -> TorchCall:
    expect(approximate in ("none", "tanh"), "approximate", repr(approximate), '"none" or "tanh"')
    return simple.gelu(input, approximate, out)


def copy(src: Input, non_blocking: bool, out: OutputOrInput) -> TorchCall:
    """`non_blocking` has no effect, as both tensors are on one device."""
    return simple.copy(src, out, broadcasts=True)


def fill(input: Input, value: LiveFloat, out: Written) -> TorchCall:
    return simple.fill(input, value, out)


def convolution(
    input: Input,
    weight: Input,
    bias: Input | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    out: Output,
) -> TorchCall:
    expect(not transposed, "transposed", transposed, "False")
    expect(output_padding == (0,) * len(stride), "output_padding", output_padding, "a zero for each stride")
    return convolve(input, weight, bias, out, stride=stride, padding=padding, dilation=dilation, groups=groups)
