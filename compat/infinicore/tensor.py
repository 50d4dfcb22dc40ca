"""A thin `Tensor` over torch, and its constructors."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from infinishim.compat.infinicore import _arithmetic
from infinishim.compat.infinicore.device import device as Device
from infinishim.compat.infinicore.dtype import dtype as DType
from infinishim.compat.infinicore.dtype import float32
from infinishim.compat.infinicore.graph import RECORDING
from infinishim.compat.infinicore.utils import numpy_to_infinicore_dtype, to_infinicore_dtype, to_torch_dtype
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

    def __add__(self, other: "Tensor") -> "Tensor":
        return computed(_arithmetic.add, {"input": self, "other": other})

    def __iadd__(self, other: "Tensor") -> "Tensor":
        return computed(_arithmetic.add, {"input": self, "other": other}, out=self)

    def __mul__(self, other: "Tensor | float") -> "Tensor":
        return product(self, other)

    __rmul__ = __mul__

    def __matmul__(self, other: "Tensor") -> "Tensor":
        return computed(_arithmetic.matmul, {"input": self, "other": other}, 1.0)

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


def _operand(name: str, value: Any) -> torch.Tensor:
    if not isinstance(value, Tensor | torch.Tensor):
        raise TypeError(f"{name} is of type {type(value).__name__}; needs a tensor of this stand-in's or of torch's")
    return _source(value)


def computed(plan: Callable[..., _arithmetic.Work], tensors: Mapping[str, Any], *scalars: Any, out: Any = None) -> Any:
    """Do what `plan` makes of the operands, or put that in the graph that is being recorded.

    Returns `out`, or a new tensor of the kind of the first operand.
    """
    operands = [*map(_operand, tensors, tensors.values()), *scalars]
    run, shape, like = plan(*operands)
    if out is None:
        out = like.new_empty(shape)
        out = Tensor(out) if isinstance(tensors["input"], Tensor) else out
    target = _operand("out", out)
    _arithmetic.expect_like("out", target, like)
    _arithmetic.expect_shape(target.shape == tuple(shape), "out", target, list(shape))
    if RECORDING.graph is not None:
        RECORDING.graph._steps.append(functools.partial(run, target, *operands))
    else:
        run(target, *operands)
    return out


def product(input: Any, other: Any, out: Any = None) -> Any:
    if isinstance(other, Real):
        return computed(_arithmetic.scale, {"input": input}, float(other), out=out)
    return computed(_arithmetic.mul, {"input": input, "other": other}, out=out)


def placed(dtype: DType | None, device: Device | None) -> dict[str, Any]:
    return {"dtype": to_torch_dtype(dtype or float32), "device": Device(device)._underlying}


def empty(
    size: Sequence[int], *, dtype: DType | None = None, device: Device | None = None, pin_memory: bool = False
) -> Tensor:
    return Tensor(torch.empty(size, pin_memory=pin_memory, **placed(dtype, device)))


def zeros(
    size: Sequence[int], *, dtype: DType | None = None, device: Device | None = None, pin_memory: bool = False
) -> Tensor:
    return Tensor(torch.zeros(size, pin_memory=pin_memory, **placed(dtype, device)))


def strided_empty(
    size: Sequence[int],
    strides: Sequence[int],
    *,
    dtype: DType | None = None,
    device: Device | None = None,
    pin_memory: bool = False,
) -> Tensor:
    return Tensor(torch.empty_strided(size, strides, pin_memory=pin_memory, **placed(dtype, device)))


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


def from_list(data: Sequence[Any], *, dtype: DType) -> Tensor:
    """A new tensor on the CPU, from a list of numbers or of equally long lists."""
    if not isinstance(data, list | tuple):
        raise TypeError(f"data is of type {type(data).__name__}; needs a list or a tuple")
    element = to_torch_dtype(dtype)
    if element.is_floating_point or element.is_complex or element == torch.bool or element.itemsize == 8:
        return Tensor(torch.tensor(data, dtype=element, device="cpu"))
    wide, limits = torch.tensor(data, dtype=torch.int64, device="cpu"), torch.iinfo(element)
    if len(outside := wide[(wide < limits.min) | (wide > limits.max)]):  # torch would wrap some around
        raise OverflowError(f"data holds {int(outside[0])}; needs {limits.min} to {limits.max} for {dtype}")
    return Tensor(wide.to(element))


def from_numpy(np_array: Any, *, dtype: DType | None = None, device: Device | None = None) -> Tensor:
    """A contiguous copy of a numpy array."""
    if not hasattr(np_array, "__array_interface__"):
        raise TypeError(f"np_array is of type {type(np_array).__name__}; needs a numpy array")
    own = numpy_to_infinicore_dtype(np_array.dtype)
    # By way of its bytes, as torch takes no array of bfloat16.
    memory = np_array.astype(np_array.dtype.newbyteorder("="), order="C").reshape(-1).view("uint8")
    values = torch.from_numpy(memory).view(to_torch_dtype(own)).view(np_array.shape)
    return Tensor(values.to(**placed(dtype or own, device)))
