"""Float32 arithmetic that the small kernels share."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from infinishim.core.platform import Platform
from infinishim.kernels.profiles import profile_of


def has_libdevice(platform: Platform) -> bool:
    return not profile_of(platform).portable


@triton.jit
def exp(x: tl.tensor, LIBDEVICE: tl.constexpr) -> tl.tensor:
    """With `LIBDEVICE` this is the function that torch calls. Triton's own loses bits far from 0."""
    if LIBDEVICE:  # noqa: SIM108
        result = libdevice.exp(x)
    else:
        result = tl.exp(x)
    return result


@triton.jit
def to_key(x: tl.tensor) -> tl.tensor:
    """An int32 that orders as `x` does, is the same for both zeros, and is never the lowest int32."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def from_key(key: tl.tensor) -> tl.tensor:
    size = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -size, size)
