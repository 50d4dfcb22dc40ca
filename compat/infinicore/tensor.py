"""A thin `Tensor` over torch, and its constructors."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from infinishim.compat.infinicore.device import device as Device
from infinishim.compat.infinicore.dtype import dtype as DType
from infinishim.compat.infinicore.dtype import float32
from infinishim.compat.infinicore.graph import RECORDING
from infinishim.compat.infinicore.utils import to_infinicore_dtype, to_torch_dtype
from infinishim.dispatch.foreign import as_torch, looks_like_tensor, view_memory


class Tensor:
    """InfiniCore's tensor interface over the torch tensor in `_underlying`. Views keep their memory alive."""

    def __init__(self, underlying: torch.Tensor, *, _torch_ref: torch.Tensor | None = None) -> None:
        self._underlying = underlying
        self._torch_ref = _torch_ref

    @property
    def shape(self) -> list[int]:
        return list(self._underlying.shape)

    @property
    def ndim(self) -> int:
        return self._underlying.ndim

    @property
    def dtype(self) -> DType:
        return to_infinicore_dtype(self._underlying.dtype)

    @property
    def device(self) -> Device:
        return Device(self._underlying.device)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self._underlying.size(dim)

    def stride(self, dim: int | None = None) -> Any:
        return list(self._underlying.stride()) if dim is None else self._underlying.stride(dim)

    def numel(self) -> int:
        return self._underlying.numel()

    def is_contiguous(self) -> bool:
        return self._underlying.is_contiguous()

    def data_ptr(self) -> int:
        return self._underlying.data_ptr()

    def permute(self, dims: Sequence[int]) -> "Tensor":
        return self._view(self._underlying.permute(list(dims)))

    def view(self, shape: Sequence[int]) -> "Tensor":
        return self._view(self._underlying.view(shape))

    def as_strided(self, size: Sequence[int], stride: Sequence[int]) -> "Tensor":
        return self._view(self._underlying.as_strided(size, stride))

    def narrow(self, dim: int, start: int, length: int) -> "Tensor":
        return self._view(self._underlying.narrow(dim, start, length))

    def squeeze(self, dim: int) -> "Tensor":
        return self._view(self._underlying.squeeze(dim))

    def unsqueeze(self, dim: int) -> "Tensor":
        return self._view(self._underlying.unsqueeze(dim))

    def contiguous(self) -> "Tensor":
        if self.is_contiguous():
            return self._view(self._underlying)
        result = Tensor(self._underlying.new_empty(self._underlying.shape))
        result.copy_(self)
        return result

    def to(self, device: Device | str) -> "Tensor":
        moved = self._underlying.to(Device(device)._underlying)
        return self._view(moved) if moved is self._underlying else Tensor(moved)

    def copy_(self, src: "Tensor | torch.Tensor") -> None:
        """Copy the elements of `src`, which has this shape and is on any device."""
        target, source = self._underlying, _source(src)
        if source.shape != target.shape:
            raise ValueError(f"src has shape {list(source.shape)}; needs {self.shape}")
        if RECORDING.graph is not None and source.device == target.device:
            RECORDING.graph._steps.append(functools.partial(self.copy_, src))
        else:
            target.copy_(source)

    def _view(self, underlying: torch.Tensor) -> "Tensor":
        return Tensor(underlying, _torch_ref=self._torch_ref)

    def __repr__(self) -> str:
        return f"infinicore.{self._underlying!r}"


def _source(src: Any) -> torch.Tensor:
    if isinstance(src, Tensor):
        return src._underlying
    if not looks_like_tensor(src):
        raise TypeError(f"src is of type {type(src).__name__}; needs a tensor")
    return src.detach() if isinstance(src, torch.Tensor) else as_torch(src)


def _placed(dtype: DType | None, device: Device | None) -> dict[str, Any]:
    return {"dtype": to_torch_dtype(dtype or float32), "device": Device(device)._underlying}


def empty(
    size: Sequence[int], *, dtype: DType | None = None, device: Device | None = None, pin_memory: bool = False
) -> Tensor:
    return Tensor(torch.empty(size, pin_memory=pin_memory, **_placed(dtype, device)))


def zeros(
    size: Sequence[int], *, dtype: DType | None = None, device: Device | None = None, pin_memory: bool = False
) -> Tensor:
    return Tensor(torch.zeros(size, pin_memory=pin_memory, **_placed(dtype, device)))


def strided_empty(
    size: Sequence[int],
    strides: Sequence[int],
    *,
    dtype: DType | None = None,
    device: Device | None = None,
    pin_memory: bool = False,
) -> Tensor:
    return Tensor(torch.empty_strided(size, strides, pin_memory=pin_memory, **_placed(dtype, device)))


def from_blob(
    data_ptr: int, size: Sequence[int], *, dtype: DType | None = None, device: Device | None = None
) -> Tensor:
    """A contiguous tensor over memory that the caller owns and must keep alive."""
    strides = [math.prod(size[axis + 1 :]) for axis in range(len(size))]
    return strided_from_blob(data_ptr, size, strides, dtype=dtype, device=device)


def strided_from_blob(
    data_ptr: int,
    size: Sequence[int],
    strides: Sequence[int],
    *,
    dtype: DType | None = None,
    device: Device | None = None,
) -> Tensor:
    """As `from_blob`, with strides in elements."""
    address, place = operator.index(data_ptr), Device(device)
    shape, steps = tuple(map(operator.index, size)), tuple(map(operator.index, strides))
    if len(shape) != len(steps) or min(shape + steps, default=0) < 0:
        raise ValueError(f"size is {list(shape)} and strides is {list(steps)}; needs as many of each, none negative")
    if address <= 0 and 0 not in shape:
        raise ValueError(f"data_ptr is {address}; needs the address of the first element")
    return Tensor(view_memory(address, shape, steps, to_torch_dtype(dtype or float32), place.type, place.index))


def from_torch(torch_tensor: torch.Tensor) -> Tensor:
    """A view of `torch_tensor`, with its strides and on its device."""
    if not isinstance(torch_tensor, torch.Tensor):
        raise TypeError(f"torch_tensor is of type {type(torch_tensor).__name__}; needs a torch.Tensor")
    to_infinicore_dtype(torch_tensor.dtype)  # raises for one that InfiniCore lacks
    return Tensor(torch_tensor.detach(), _torch_ref=torch_tensor)
