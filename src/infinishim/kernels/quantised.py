"""Caches of 8 bits, which stand for their contents times a scale: their checks, and their coding in torch."""

import torch
from torch import Tensor

from infinishim.core.errors import InvalidCallError
from infinishim.core.expect import CODED_DTYPES, either, expect, expect_dtype, expect_one_dtype
from infinishim.core.specs import TensorSpec
from infinishim.core.views import Arguments

Scales = tuple[TensorSpec, TensorSpec] | tuple[None, None]


def expect_scale(scale: TensorSpec, kv_heads: int) -> None:
    expect_dtype(("float32",), scale)
    expect(scale.numel in (1, kv_heads), f"the shape of {scale.name}", scale.shape, "one element, or one per KV head")


def _per_head(scale: TensorSpec, kv_heads: int) -> TensorSpec:
    """A scale viewed as (kv_heads,)."""
    expect_scale(scale, kv_heads)
    expect(scale.numel == 1 or scale.ndim == 1, f"the shape of {scale.name}", scale.shape, f"({kv_heads},)")
    return scale.as_strided((kv_heads,), (0,) if scale.numel == 1 else scale.strides)


def scales_of(k: TensorSpec, v: TensorSpec, k_scale: TensorSpec | None, v_scale: TensorSpec | None) -> Scales:
    """The scales of two caches (..., kv_heads, size), per head. An 8-bit cache needs them, and no other takes any."""
    if k.dtype not in CODED_DTYPES:
        for scale in filter(None, (k_scale, v_scale)):
            raise InvalidCallError(
                f"{scale.name} is given but {k.name} is {k.dtype}; needs a cache of {either(CODED_DTYPES)}, or no scale"
            )
        return None, None
    expect_one_dtype(CODED_DTYPES, k, v)
    if k_scale is None or v_scale is None:
        missing = "k_scale" if k_scale is None else "v_scale"
        raise InvalidCallError(
            f"{missing} is None but {k.name} is {k.dtype}; needs a float32 scale of one element, or one per KV head"
        )
    return _per_head(k_scale, k.shape[-2]), _per_head(v_scale, k.shape[-2])


def check_scales(args: Arguments, *scales: TensorSpec | None) -> None:
    for scale in filter(None, scales):
        for value in args[scale.position].flatten().tolist():
            expect(0 < value < torch.inf, f"a value of {scale.name}", value, "a positive, finite number")


def encoded(values: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`values`, (..., kv_heads, size), as a cache of `dtype` holds them: divided, saturated and rounded to even."""
    if scale is None:
        return values
    quotients = values.float() / scale[:, None]
    if dtype == torch.int8:
        return quotients.nan_to_num_(0).round_().clamp_(-128, 127).to(dtype)
    return quotients.clamp_(-448, 448).to(dtype)
