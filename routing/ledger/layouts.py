"""Which calls share a record: those that no rule would tell apart, however their sizes grow. Needs no torch.

`recorder/recorder.cc` sorts C++ calls in the same way.
"""

import math
from collections.abc import Hashable
from typing import Any

from infinishim.core.call import Call
from infinishim.core.specs import TensorSpec

SIZED_LAYOUTS = 48
"""A site's first records tell sizes apart, to the next power of two."""
LAYOUTS = 96
"""Its later ones only tell none, one and many apart. Past this many, one `mixed` record per route takes the rest."""

_PAGED = ("paged_attention", "paged_caching", "mha_", "flash_attn_", "reshape_and_cache")
_HEADS = ("q", "out", "key", "value")
_PAGES = ("k", "v", "k_cache", "v_cache", "key_cache", "value_cache")


def exact_axes(operator: str, argument: str) -> int:
    """How many of a tensor's last axes, never its first, the rules read: head size, heads and page size."""
    name = operator.rpartition(".")[2]
    if not name.startswith(_PAGED):
        return 0
    if argument in _PAGES:
        return 2 if name == "flash_attn_with_kvcache" else 3  # whose caches may be dense, and grow
    return 2 if argument in _HEADS else 0


def _rough(size: int, sized: bool) -> int:
    return (size - 1).bit_length() + 1 if sized and size > 0 else min(size, 2)


def _tensor(spec: TensorSpec, exact: int, sized: bool) -> Hashable:
    growing = max(spec.ndim - exact, 1)
    spans = [size * stride for size, stride in zip(spec.shape, spec.strides, strict=True)]
    # Strides grow with sizes. What stays is which axis each one lies just beyond.
    packing = tuple([(min(stride, 2), *[stride == span for span in spans]) for stride in spec.strides])
    return (
        *[_rough(size, sized) for size in spec.shape[:growing]], spec.shape[growing:], packing, spec.dtype,
        spec.device, exact and (spec.is_aligned, spec.numel >= 2**31),
    )  # fmt: skip


def _scalar(value: Any, sized: bool) -> Hashable:
    if type(value) is int:
        return _rough(value, sized)
    if type(value) is tuple:
        return tuple([_scalar(each, sized) for each in value])
    if type(value) is float and not sized:
        return value > 0, value < 0, math.isfinite(value)
    return value


def layout_of(call: Call, sized: bool) -> Hashable:
    return tuple(
        [
            _tensor(value, exact_axes(call.operator, name), sized)
            if isinstance(value, TensorSpec)
            else _scalar(value, sized)
            for name, value in zip(call.names, call.values, strict=True)
        ]
    )
