"""Matrix product."""

from infinishim.compat.infinicore import _arithmetic
from infinishim.compat.infinicore._calls import AnyTensor
from infinishim.compat.infinicore.tensor import computed


def matmul(input: AnyTensor, other: AnyTensor, *, alpha: float = 1.0, out: AnyTensor | None = None) -> AnyTensor:
    """`alpha * input @ other`, over any leading axes."""
    return computed(_arithmetic.matmul, {"input": input, "other": other}, alpha, out=out)
