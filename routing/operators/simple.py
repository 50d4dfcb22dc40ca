"""Activations, softmaxes, copies and convolution.

Each replacement takes a legacy call's tensors as they are, so both routes run the same operation.
"""

from typing import Any

from infinishim.canonical.contracts import simple as canonical
from infinishim.legacy.contracts import simple as legacy
from infinishim.routing.route import Route


def _same(*arguments: Any) -> tuple[Any, ...]:
    return arguments


def _as_convolution(
    input: Any, weight: Any, bias: Any, padding: Any, stride: Any, dilation: Any, groups: int, out: Any
) -> tuple[Any, ...]:
    return input, weight, bias, stride, padding, dilation, False, (0,) * len(stride), groups, out


GELU_INFINILM = Route("infini.ops.gelu_infinilm", legacy.gelu, respell=lambda x, approximate, out: (x, "none", out))
GELUTANH_INFINILM = Route("infini.ops.gelutanh_infinilm", legacy.gelutanh, respell=lambda x, out: (x, "tanh", out))
RELU_INFINILM = Route("infini.ops.relu_infinilm", legacy.relu, respell=_same)
SIGMOID_INFINILM = Route("infini.ops.sigmoid_infinilm", legacy.sigmoid, respell=_same)
SILU_AND_MUL_INFINILM = Route("infini.ops.silu_and_mul_infinilm", legacy.silu_and_mul, respell=_same)
SOFTMAX_INFINILM = Route("infini.ops.softmax_infinilm", legacy.softmax, respell=_same)
SCALED_SOFTMAX_INFINILM = Route("infini.ops.scaled_softmax_infinilm", legacy.scaled_softmax, respell=_same)
CAUSAL_SOFTMAX_INFINILM = Route("infini.ops.causal_softmax_infinilm", legacy.causal_softmax, respell=_same)
REARRANGE_INFINILM = Route("infini.ops.rearrange_infinilm", legacy.rearrange, respell=lambda x, out: (x, False, out))
ZEROS_INFINILM = Route("infini.ops.zeros_infinilm", legacy.zeros, respell=lambda x, out: (x, 0.0, out))
CONV_INFINILM = Route("infini.ops.conv_infinilm", legacy.conv, respell=_as_convolution)

GELU = Route("infini.ops.gelu", canonical.gelu, indices=(0, 8))
RELU = Route("infini.ops.relu", canonical.relu, indices=(0, 8))
SIGMOID = Route("infini.ops.sigmoid", canonical.sigmoid, indices=(0, 8))
SILU_AND_MUL = Route("infini.ops.silu_and_mul", canonical.silu_and_mul, indices=(0, 16))
SOFTMAX = Route("infini.ops.softmax", canonical.softmax, indices=(0, 8))
SCALED_SOFTMAX = Route("infini.ops.scaled_softmax", canonical.scaled_softmax)
CAUSAL_SOFTMAX = Route("infini.ops.causal_softmax", canonical.causal_softmax)
COPY = Route("infini.ops.copy", canonical.copy)
FILL = Route("infini.ops.fill", canonical.fill)
CONVOLUTION = Route("infini.ops.convolution", canonical.convolution)
