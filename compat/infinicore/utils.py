"""Convert between InfiniCore's dtypes and those of torch and numpy."""

import importlib
from typing import Any

import torch

from infinishim.compat.infinicore.dtype import BY_TORCH_DTYPE, dtype
from infinishim.dispatch.foreign import torch_dtype as torch_dtype_named


def to_torch_dtype(infini_dtype: dtype) -> torch.dtype:
    if not isinstance(infini_dtype, dtype):
        raise ValueError(f"dtype is {infini_dtype!r}; needs one of infinicore's, such as infinicore.float16")
    return infini_dtype._underlying


def to_infinicore_dtype(torch_dtype: torch.dtype) -> dtype:
    if torch_dtype not in BY_TORCH_DTYPE:
        raise ValueError(f"dtype is {torch_dtype!r}; needs a torch dtype that InfiniCore has too")
    return BY_TORCH_DTYPE[torch_dtype]


def infinicore_to_numpy_dtype(infini_dtype: dtype) -> Any:
    """Needs numpy and, for bfloat16, ml_dtypes."""
    element = to_torch_dtype(infini_dtype)
    if element == torch.bfloat16:
        return importlib.import_module("ml_dtypes").bfloat16
    if element in (torch.float8_e4m3fn, torch.complex32):
        raise ValueError(f"dtype is {infini_dtype!r}; needs one that numpy has too")
    return torch.empty(0, dtype=element, device="cpu").numpy().dtype.type


def numpy_to_infinicore_dtype(numpy_dtype: Any) -> dtype:
    element = torch_dtype_named(importlib.import_module("numpy").dtype(numpy_dtype).name)
    if element not in BY_TORCH_DTYPE:
        raise ValueError(f"dtype is {numpy_dtype!r}; needs a numpy dtype that InfiniCore has too")
    return BY_TORCH_DTYPE[element]
