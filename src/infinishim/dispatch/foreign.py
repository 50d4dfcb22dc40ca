"""See another library's tensors as torch tensors, without a copy."""

import functools
from typing import Any

import torch


def looks_like_tensor(value: object) -> bool:
    """Whether `value` has all that InfiniOps asks of a tensor."""
    return all(hasattr(value, name) for name in ("data_ptr", "shape", "stride", "dtype", "device"))


def torch_dtype(dtype: object) -> torch.dtype | None:
    """The torch dtype of the same name as another library's dtype, if there is one."""
    found = getattr(torch, str(dtype).rpartition(".")[2], None)
    return found if isinstance(found, torch.dtype) else None


@functools.lru_cache(maxsize=4096)
def view_memory(
    address: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device_type: str,
    device_index: int,
) -> torch.Tensor:
    """A tensor over memory that someone else owns. It keeps nothing alive, so it is safe to cache."""
    device = torch.device("cpu") if device_type == "cpu" else torch.device(device_type, device_index)
    with torch.inference_mode(False):
        if 0 in shape:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)
        elements = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        storage = torch._C._construct_storage_from_data_pointer(address, device, elements * dtype.itemsize)
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


def as_torch(tensor: Any) -> torch.Tensor:
    """A torch view of a duck-typed tensor, valid while that tensor lives.

    Raises:
        TypeError: with what is needed, if torch has no such dtype or strides.
    """
    dtype, strides, device = torch_dtype(tensor.dtype), tuple(tensor.stride()), tensor.device
    if dtype is None or min(strides, default=0) < 0:
        raise TypeError(f"a torch dtype and no negative stride, not {tensor.dtype} and {strides}")
    return view_memory(tensor.data_ptr(), tuple(tensor.shape), strides, dtype, device.type, device.index or 0)
