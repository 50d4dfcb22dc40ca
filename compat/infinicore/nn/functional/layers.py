"""The dense layers of a transformer. Each returns `out`, or a new contiguous tensor."""

from collections.abc import Sequence
from typing import Any

from infinishim.compat.infinicore import _arithmetic
from infinishim.compat.infinicore._calls import AnyTensor, allocate, shape_of, submit
from infinishim.compat.infinicore.tensor import computed
from infinishim.core.expect import expect
from infinishim.routing.operators.simple import CAUSAL_SOFTMAX


def linear(
    input: AnyTensor,
    weight: AnyTensor,
    bias: AnyTensor | None = None,
    *,
    alpha: float = 1.0,
    out: AnyTensor | None = None,
) -> AnyTensor:
    """`alpha * input @ weight.T + bias`, for a weight of (outputs, inputs)."""
    tensors = {"input": input, "weight": weight}
    if bias is None:
        return computed(_arithmetic.linear, tensors, None, alpha, out=out)
    return computed(_arithmetic.linear, {**tensors, "bias": bias}, alpha, out=out)


def expect_unset(**options: Any) -> None:
    """For the arguments that upstream has only to look like torch."""
    for name, value in options.items():
        expect(value is None or value is False, name, repr(value), "to be left out, as in InfiniCore")


def embedding(
    input: AnyTensor,
    weight: AnyTensor,
    padding_idx: None = None,
    max_norm: None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    *,
    out: AnyTensor | None = None,
) -> AnyTensor:
    """The rows of `weight` that `input` names. `input` may be on the CPU."""
    expect_unset(padding_idx=padding_idx, max_norm=max_norm, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)
    return computed(_arithmetic.embedding, {"input": input, "weight": weight}, out=out)


def rms_norm(
    input: AnyTensor,
    normalized_shape: Sequence[int],
    weight: AnyTensor,
    eps: float = 1e-5,
    *,
    out: AnyTensor | None = None,
) -> AnyTensor:
    """Divide by the root mean square over the last axes, and multiply by `weight`, which may be of another dtype."""
    needed = list(shape_of(weight))
    expect(list(normalized_shape) == needed, "normalized_shape", list(normalized_shape), f"weight's {needed}")
    return computed(_arithmetic.rms_norm, {"input": input, "weight": weight}, eps, out=out)


def silu(input: AnyTensor, inplace: bool = False, *, out: AnyTensor | None = None) -> AnyTensor:
    return computed(_arithmetic.silu, {"input": input}, out=input if inplace else out)


def causal_softmax(input: AnyTensor, out: AnyTensor | None = None) -> AnyTensor:
    """Softmax over the keys of (..., queries, keys), in which the last query sees them all."""
    if out is None:
        out = allocate(input, shape_of(input))
    submit(CAUSAL_SOFTMAX, (input, out))
    return out
