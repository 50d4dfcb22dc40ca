"""Elementwise sum."""

from infinishim.compat.infinicore import _arithmetic
from infinishim.compat.infinicore._calls import AnyTensor
from infinishim.compat.infinicore.tensor import computed


def add(input: AnyTensor, other: AnyTensor, *, out: AnyTensor | None = None) -> AnyTensor:
    return computed(_arithmetic.add, {"input": input, "other": other}, out=out)
