"""Activations, softmaxes, copies and convolution.

Each replacement takes a legacy call's tensors as they are, so both routes run the same operation.
"""

from infinishim.canonical.contracts import simple as canonical
from infinishim.legacy.contracts import simple as legacy
from infinishim.routing.route import Route

GELU_INFINILM = Route("infini.ops.gelu_infinilm", legacy.gelu)
GELUTANH_INFINILM = Route("infini.ops.gelutanh_infinilm", legacy.gelutanh)
RELU_INFINILM = Route("infini.ops.relu_infinilm", legacy.relu)
SIGMOID_INFINILM = Route("infini.ops.sigmoid_infinilm", legacy.sigmoid)
SILU_AND_MUL_INFINILM = Route("infini.ops.silu_and_mul_infinilm", legacy.silu_and_mul)
SOFTMAX_INFINILM = Route("infini.ops.softmax_infinilm", legacy.softmax)
SCALED_SOFTMAX_INFINILM = Route("infini.ops.scaled_softmax_infinilm", legacy.scaled_softmax)
CAUSAL_SOFTMAX_INFINILM = Route("infini.ops.causal_softmax_infinilm", legacy.causal_softmax)
REARRANGE_INFINILM = Route("infini.ops.rearrange_infinilm", legacy.rearrange)
ZEROS_INFINILM = Route("infini.ops.zeros_infinilm", legacy.zeros)
CONV_INFINILM = Route("infini.ops.conv_infinilm", legacy.conv)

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
