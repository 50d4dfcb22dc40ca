"""What tells the compiled variants of a Triton kernel apart, in memory and on disk."""

import dis
from collections.abc import Hashable
from typing import Any

import torch

from infinishim.core.call import LiveValue
from infinishim.core.specs import TensorSpec


class _Pointer:
    """Stands for a tensor while compiling."""

    def __init__(self, spec: TensorSpec) -> None:
        self.dtype, self._address = getattr(torch, spec.dtype), spec.misalignment

    def data_ptr(self) -> int:
        return self._address


def stand_in(parameter: Any, value: Any) -> Any:
    """What a kernel is compiled for."""
    if type(value) is LiveValue:
        return 0.5 if "f" in str(parameter.annotation) else 2**40 + 1
    return _Pointer(value) if type(value) is TensorSpec else value


def variant_key(kernel: Any, values: list[Any]) -> list[Hashable]:
    """All that Triton looks at when it picks a kernel's variant for `values`."""
    key: list[Hashable] = []
    for parameter, value in zip(kernel.params, values, strict=True):
        kind = type(value)
        if value is None or parameter.is_constexpr:
            key.append(value)
        elif kind is int:
            narrow = -(2**31) <= value < 2**31
            key.append(narrow if parameter.do_not_specialize else (narrow, value == 1, value % 16 == 0))
        elif kind is TensorSpec:
            key.append(value.dtype if parameter.do_not_specialize else (value.dtype, not value.misalignment))
        else:
            key.append(kind.__name__)
    return key


def settle_cache_key(kernel: Any) -> None:
    """Hash the functions that `kernel` calls before it, and theirs before them.

    Triton's key for its disk cache depends on which of them were hashed earlier. So a process that meets the kernels
    in another order would compile them all again.
    """
    if kernel.hash is None:
        for step in dis.get_instructions(kernel.fn):
            callee = kernel.fn.__globals__.get(step.argval) if step.opname == "LOAD_GLOBAL" else None
            if hasattr(type(callee), "cache_key"):
                settle_cache_key(callee)
        kernel.cache_key  # noqa: B018
