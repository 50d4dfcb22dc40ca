"""Convert between torch's dtypes and InfiniCore's."""

import torch

from infinishim.compat.infinicore.dtype import BY_TORCH_DTYPE, dtype


def to_torch_dtype(infini_dtype: dtype) -> torch.dtype:
    if not isinstance(infini_dtype, dtype):
        raise ValueError(f"dtype is {infini_dtype!r}; needs one of infinicore's, such as infinicore.float16")
    return infini_dtype._underlying


def to_infinicore_dtype(torch_dtype: torch.dtype) -> dtype:
    if torch_dtype not in BY_TORCH_DTYPE:
        raise ValueError(f"dtype is {torch_dtype!r}; needs a torch dtype that InfiniCore has too")
    return BY_TORCH_DTYPE[torch_dtype]
