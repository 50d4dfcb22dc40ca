"""What a rule may know about a tensor: everything but its values. Needs no torch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

ALIGNMENT = 16
"""Bytes in the widest load that a kernel makes."""


class TensorSpec(NamedTuple):
    """A tensor argument of a call, or a view that starts at the same address."""

    name: str
    """The argument's name as the caller knows it, for messages."""
    position: int
    """Where the tensor stands among the call's arguments."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    dtype: str
    """torch's name without its prefix, such as "float16"."""
    itemsize: int
    device: str
    misalignment: int = 0
    """The address of the first element modulo `ALIGNMENT`."""
    is_view: bool = False
    """Whether shape and strides may differ from those of the argument itself."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """Bytes from the start of the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.itemsize

    @property
    def last_is_dense(self) -> bool:
        return not self.shape or self.shape[-1] <= 1 or self.strides[-1] == 1 or 0 in self.shape

    @property
    def is_contiguous(self) -> bool:
        expected = 1
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size > 1 and stride != expected:
                return 0 in self.shape
            expected *= size
        return True

    @property
    def is_strictly_contiguous(self) -> bool:
        """As InfiniOps judges. Unlike torch, it holds axes of size 1 to their strides too."""
        needed = [size * stride for size, stride in zip(self.shape[1:], self.strides[1:], strict=True)]
        is_broadcast = (1, 0) in zip(self.shape, self.strides, strict=True)
        return not self.shape or (list(self.strides) == [*needed, 1] and not is_broadcast)

    @property
    def is_aligned(self) -> bool:
        """Whether every row starts on a 16-byte boundary."""
        outer = zip(self.shape[:-1], self.strides[:-1], strict=True)
        return not self.misalignment and not any(
            size > 1 and stride * self.itemsize % ALIGNMENT for size, stride in outer
        )

    def as_strided(self, shape: Sequence[int], strides: Sequence[int]) -> "TensorSpec":
        return TensorSpec(
            self.name, self.position, tuple(shape), tuple(strides),
            self.dtype, self.itemsize, self.device, self.misalignment, True,
        )  # fmt: skip

    def transpose(self, first: int, second: int) -> "TensorSpec":
        shape, strides = list(self.shape), list(self.strides)
        shape[first], shape[second] = shape[second], shape[first]
        strides[first], strides[second] = strides[second], strides[first]
        return self.as_strided(shape, strides)

    def unsqueeze(self, dim: int) -> "TensorSpec":
        """Insert an axis of size 1 before axis `dim`, which counts from 0."""
        shape, strides = self.shape, self.strides
        stride = shape[dim] * strides[dim] if dim < len(shape) else 1
        return self.as_strided((*shape[:dim], 1, *shape[dim:]), (*strides[:dim], stride, *strides[dim:]))

    def squeeze(self, dim: int) -> "TensorSpec":
        """Keep the first slice of axis `dim`, which counts from 0, and drop that axis."""
        shape, strides = self.shape, self.strides
        return self.as_strided(shape[:dim] + shape[dim + 1 :], strides[:dim] + strides[dim + 1 :])

    def head(self, rows: int) -> "TensorSpec":
        """The first `rows` slices of axis 0."""
        return self if rows == self.shape[0] else self.as_strided((rows, *self.shape[1:]), self.strides)

    def __str__(self) -> str:
        layout = "" if self.is_contiguous else f"  strides {self.strides}"
        return f"{self.shape}  {self.dtype}  {self.device}{layout}"
