"""Element types."""

from dataclasses import dataclass, field

import torch


@dataclass(frozen=True, repr=False)
class dtype:
    """An element type, such as `infinicore.float16`."""

    _name: str
    _underlying: torch.dtype = field(compare=False)

    def __repr__(self) -> str:
        return f"infinicore.{self._name}"


BY_TORCH_DTYPE: dict[torch.dtype, dtype] = {}


def _define(name: str, underlying: torch.dtype) -> dtype:
    return BY_TORCH_DTYPE.setdefault(underlying, dtype(name, underlying))


float8 = _define("float8", torch.float8_e4m3fn)
float16 = half = _define("float16", torch.float16)
bfloat16 = _define("bfloat16", torch.bfloat16)
float32 = float = _define("float32", torch.float32)
float64 = double = _define("float64", torch.float64)
complex32 = chalf = _define("complex32", torch.complex32)
complex64 = cfloat = _define("complex64", torch.complex64)
complex128 = cdouble = _define("complex128", torch.complex128)
int8 = _define("int8", torch.int8)
int16 = short = _define("int16", torch.int16)
int32 = int = _define("int32", torch.int32)
int64 = long = _define("int64", torch.int64)
uint8 = _define("uint8", torch.uint8)
uint16 = _define("uint16", torch.uint16)
uint32 = _define("uint32", torch.uint32)
uint64 = _define("uint64", torch.uint64)
bool = _define("bool", torch.bool)
