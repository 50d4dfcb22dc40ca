"""Reading and writing caches of 8 bits in Triton."""

from typing import Any

import triton
import triton.language as tl

from infinishim.core.platform import Platform
from infinishim.core.specs import TensorSpec

_ROUNDER = tl.constexpr(1.5 * 2**23)
"""A float32 that this is added to has no fraction left."""

# Each turns the four bytes of $2 into two pairs of float16: bytes 0, 1 and 2, 3 in order, or 0, 2 and 1, 3 apart.
_INT8 = (
    "{ .reg .b32 t, c; xor.b32 t, $2, 0x80808080; mov.b32 c, 0x64806480; prmt.b32 $0, t, 0x64646464, %s;"
    " prmt.b32 $1, t, 0x64646464, %s; sub.f16x2 $0, $0, c; sub.f16x2 $1, $1, c; }"
)
_INT8_IN_ORDER, _INT8_APART = tl.constexpr(_INT8 % ("0x4140", "0x4342")), tl.constexpr(_INT8 % ("0x4240", "0x4341"))
_FLOAT8_APART = tl.constexpr(
    "{ .reg .b32 t; .reg .b16 l, h; prmt.b32 t, $2, 0, 0x3120; mov.b32 {l, h}, t;"
    " cvt.rn.f16x2.e4m3x2 $0, l; cvt.rn.f16x2.e4m3x2 $1, h; }"
)
_FLOAT8_IN_ORDER = tl.constexpr(
    "{ .reg .b16 l, h; mov.b32 {l, h}, $2; cvt.rn.f16x2.e4m3x2 $0, l; cvt.rn.f16x2.e4m3x2 $1, h; }"
)
# These turn them into two pairs of bfloat16, in order, by way of float32.
_INT8_TO_BFLOAT16 = tl.constexpr(
    "{ .reg .b32 t, a<4>; xor.b32 t, $2, 0x80808080;"
    + "".join(f" prmt.b32 a{i}, t, 0x4B000000, 0x744{i}; sub.f32 a{i}, a{i}, 0f4B000080;" for i in range(4))
    + " prmt.b32 $0, a0, a1, 0x7632; prmt.b32 $1, a2, a3, 0x7632; }"
)


def as_loaded(cache: TensorSpec, platform: Platform) -> TensorSpec:
    """A float8 cache as uint8 where the device has no such type. The functions here then work on its bits."""
    has_float8 = platform.vendor == "nvidia" and platform.capability >= (8, 9)
    return cache._replace(dtype="uint8") if cache.dtype == "float8_e4m3fn" and not has_float8 else cache


def scale_arguments(k_scale: TensorSpec | None, v_scale: TensorSpec | None) -> dict[str, Any]:
    return {
        "k_scale": k_scale, "k_scale_step": k_scale and k_scale.strides[0],
        "v_scale": v_scale, "v_scale_step": v_scale and v_scale.strides[0],
    }  # fmt: skip


@triton.jit
def decoded(tile: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A tile of a cache as `DTYPE`, which holds it exactly, and without its scale."""
    if tile.dtype == tl.uint8:
        # Moved into a float16's fields, the bits stand for a 256th of their value.
        bits = tile.to(tl.uint16)
        moved = tl.where((bits & 127) == 127, 0x7E00, ((bits & 127) << 7) | ((bits & 128) << 8))
        tile = moved.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif tile.dtype == tl.int8:
        # The float16 numbers from 1024 on are one apart. Counting from there is far cheaper than converting.
        tile = (tile.to(tl.uint8, bitcast=True).to(tl.uint16) ^ 0x6480).to(tl.float16, bitcast=True) - 1152
    return tile.to(DTYPE)


@triton.jit
def decoded_keys(tile: tl.tensor, DTYPE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """`decoded`. With `PTX`, which needs a `DTYPE` of float16, in a third of the instructions."""
    if PTX and tile.dtype == tl.int8:
        tile = tl.inline_asm_elementwise(_INT8_IN_ORDER, "=r,=r,r", [tile], tl.float16, is_pure=True, pack=4)
    return decoded(tile, DTYPE)


@triton.jit
def widened(tile: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A tile of int8 or float8 as float16 or bfloat16. It uses PTX."""
    if tl.float16 == DTYPE:
        tile = decoded_keys(tile, DTYPE, True)
    elif tile.dtype == tl.int8:
        tile = tl.inline_asm_elementwise(_INT8_TO_BFLOAT16, "=r,=r,r", [tile], tl.bfloat16, is_pure=True, pack=4)
    else:
        # Straight from float16, the conversion would take the unit that the softmax needs.
        tile = tile.to(tl.float16).to(tl.float32).to(tl.bfloat16)
    return tile


@triton.jit
def decoded_pairs(pairs: tl.tensor, CODE: tl.constexpr) -> tuple:
    """The even and the odd columns, as float16, of a tile of `CODE` that was loaded as uint16. It uses PTX."""
    return tl.inline_asm_elementwise(
        _INT8_APART if tl.int8 == CODE else _FLOAT8_APART, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2
    )


@triton.jit
def decoded_fours(pairs: tl.tensor, CODE: tl.constexpr) -> tuple:
    """`decoded_pairs`, but for the first two and the last two of every four columns, which takes less."""
    return tl.inline_asm_elementwise(
        _INT8_IN_ORDER if tl.int8 == CODE else _FLOAT8_IN_ORDER, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2
    )


@triton.jit
def encoded(
    tile: tl.tensor, scales: tl.tensor, step: tl.tensor, heads: tl.tensor, wanted: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """A row for each of `heads`, as a cache of `DTYPE` holds it: divided, saturated and rounded to even."""
    if scales is not None:
        divisors = tl.load(scales + heads * step, mask=wanted, other=1.0)
        x = tl.math.div_rn(tile.to(tl.float32), tl.broadcast_to(divisors[:, None], tile.shape))
        if DTYPE == tl.int8:  # noqa: SIM300
            tile = (tl.where(x == x, tl.minimum(tl.maximum(x, -128.0), 127.0), 0.0) + _ROUNDER - _ROUNDER).to(tl.int8)
        else:
            size = tl.minimum(tl.abs(x), 448.0)
            bits = size.to(tl.int32, bitcast=True)
            normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
            code = tl.where(size < 2.0**-6, (size * 512 + _ROUNDER - _ROUNDER).to(tl.int32), normal)
            code = tl.where(x == x, code, 127) | ((x.to(tl.int32, bitcast=True) >> 24) & 128)
            tile = code.to(tl.uint8).to(DTYPE, bitcast=True)
    return tile


@triton.jit
def float16_scale(peak: tl.tensor) -> tl.tensor:
    """The power of two that, divided into numbers of at most `peak`, fills the range of float16."""
    exponent = tl.minimum(tl.maximum(peak.to(tl.int32, bitcast=True) >> 23, 15), 254)
    return ((exponent - 14) << 23).to(tl.float32, bitcast=True)
