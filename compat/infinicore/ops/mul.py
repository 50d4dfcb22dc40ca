"""Elementwise product, with a tensor or a number."""

from infinishim.compat.infinicore._calls import AnyTensor
from infinishim.compat.infinicore.tensor import product


def mul(input: AnyTensor, other: AnyTensor | float, *, out: AnyTensor | None = None) -> AnyTensor:
    return product(input, other, out)
