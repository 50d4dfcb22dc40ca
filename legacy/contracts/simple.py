"""Legacy activations, softmaxes, copies and convolution."""

from infinishim.core.expect import expect
from infinishim.core.signature import Input, Ints, Output, OutputOrInput, Written
from infinishim.kernels import simple
from infinishim.kernels.convolution import convolve
from infinishim.kernels.simple import causal_softmax, relu, scaled_softmax, sigmoid, silu_and_mul, softmax
from infinishim.kernels.torch_call import TorchCall

__all__ = [
    "causal_softmax", "conv", "gelu", "gelutanh", "rearrange", "relu", "scaled_softmax", "sigmoid",
    "silu_and_mul", "softmax", "zeros",
]  # fmt: skip


def gelu(input: Input, approximate: str, out: OutputOrInput) -> TorchCall:
    needed = '"none" or "", as gelutanh_infinilm is the tanh form'
    expect(approximate in ("none", ""), "approximate", repr(approximate), needed)
    return simple.gelu(input, "none", out)


def gelutanh(input: Input, out: OutputOrInput) -> TorchCall:
    return simple.gelu(input, "tanh", out)


def rearrange(input: Input, out: OutputOrInput) -> TorchCall:
    return simple.copy(input, out, broadcasts=False)


def zeros(input: Input, out: Written) -> TorchCall:
    return simple.fill(input, None, out)


def conv(
    input: Input,
    weight: Input,
    bias: Input | None,
    padding: Ints,
    stride: Ints,
    dilation: Ints,
    groups: int,
    out: Output,
) -> TorchCall:
    return convolve(input, weight, bias, out, stride=stride, padding=padding, dilation=dilation, groups=groups)
