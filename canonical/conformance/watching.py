"""Watch a call for copies and host syncs.

torch's operators are seen on any device. What a compiled kernel does inside is seen only in the device's
peak memory and, on "cuda", by torch's own detector of syncs.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from infinishim.core.platform import Platform

_COPYING = {
    "_to_copy", "cat", "clone", "constant_pad_nd", "copy", "copy_", "cumsum", "embedding", "flip", "gather", "index",
    "index_copy", "index_copy_", "index_put", "index_put_", "index_select", "masked_select", "repeat", "roll",
    "stack", "take",
}  # fmt: skip
_READING = {
    "__array__", "__bool__", "__float__", "__index__", "__int__", "cpu", "equal", "item", "masked_select", "nonzero",
    "numpy", "tolist", "unique",
}  # fmt: skip
_LARGE = 2**25
"""Bytes. Honest scratch for the suite's few tokens is far smaller."""

Seen = dict[str, str]
"""The code of a cost, or `POOL_COPY`, and the first evidence of it."""

POOL_COPY = "copy of a whole cache"


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and value.numel()]


class _Copies(TorchDispatchMode):
    """Notes an operator that moves data between the caller's memory and any other."""

    def __init__(self, tensors: Mapping[str, Tensor], seen: Seen) -> None:
        super().__init__()
        self._names, self._seen = {_memory(tensor): name for name, tensor in tensors.items()}, seen

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        if name in _COPYING or torch.Tag.pointwise in func.tags:
            sources = [self._names.get(_memory(tensor)) for tensor in _tensors(args)]
            source = next(filter(None, sources), None)
            for made in _tensors(result):
                target = self._names.get(_memory(made))
                if source and not target:
                    code = POOL_COPY if made.nbytes >= _LARGE else "copy"
                    self._seen.setdefault(code, f"makes a temporary from {source} ({name})")
                elif target and name == "copy_" and None in sources:
                    self._seen.setdefault("copy", f"copies a temporary into {target}")
        return result


class _Reads(TorchFunctionMode):
    """Notes a function that brings a value from the device to the host."""

    def __init__(self, device: torch.device, seen: Seen) -> None:
        self._device, self._seen = device, seen

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if args and isinstance(args[0], Tensor) and args[0].device == self._device:
            moved = name == "to" and result.is_cpu and not args[0].is_cpu
            if moved or name in _READING:
                self._seen.setdefault("host-sync", f"reads the device's memory on the host ({name})")
        return result


@contextlib.contextmanager
def _cuda_syncs(seen: Seen) -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        seen.setdefault("host-sync", "waits for the device")


@contextlib.contextmanager
def _peak_memory(module: Any, device: torch.device, seen: Seen) -> Iterator[None]:
    module.reset_peak_memory_stats(device)
    before = module.memory_allocated(device)
    yield
    grown = module.max_memory_allocated(device) - before
    if grown >= _LARGE:
        seen.setdefault("copy", f"allocates {grown >> 20} MiB, enough to copy the cache")


def watch(call: Callable[[], object], tensors: Mapping[str, Tensor], platform: Platform) -> Seen:
    """Make the call, and say which costs it had."""
    seen: Seen = {}
    device = next(iter(tensors.values())).device
    module = getattr(torch, device.type, None)
    with contextlib.ExitStack() as stack:
        if hasattr(module, "reset_peak_memory_stats") and any(t.nbytes >= _LARGE for t in tensors.values()):
            stack.enter_context(_peak_memory(module, device, seen))
        if device.type == "cuda":
            stack.enter_context(_cuda_syncs(seen))
        stack.enter_context(_Copies(tensors, seen))
        if platform.is_accelerator:
            stack.enter_context(_Reads(device, seen))
        call()
    return seen
