"""Upstream's own kernels, in the form in which the router falls back on them and verifies against them."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from infinishim.canonical.providers.infiniops.launch import checked_offset, seed_bits
from infinishim.compat.infinicore import _bridge
from infinishim.compat.upstream.preconditions import CORE_VENDORS, meets_preconditions
from infinishim.core.call import Call
from infinishim.core.expect import expect
from infinishim.core.views import Arguments
from infinishim.kernels.sampling.sorting import core_topk
from infinishim.routing.catalogue import Entry
from infinishim.routing.streams import current_handle


def _draw_values(args: Arguments) -> Arguments:
    logits, k, p, seed, offset, out = args
    return logits, k, p, seed_bits(seed), checked_offset(offset), out


def _pick_values(args: Arguments) -> Arguments:
    expect(0 < args[3] < 2**31, "topk", args[3], "1 to 2**31 - 1")
    return args


def _core_pick_values(args: Arguments) -> Arguments:
    core_topk(*args[1:5])  # raises for a 0 with which the kernel would read outside its array
    return args


_VALUES: dict[str, Callable[[Arguments], Arguments]] = {
    "top_k_top_p_sample_infinilm": _draw_values,
    "random_sample_infinilm": _pick_values,
    "random_sample": _core_pick_values,
}
"""The samplers' scalars are no part of a call's description, so they are checked on every call."""


class OpsKernel:
    """An `infini.ops` function. It takes torch tensors, in the contract's order, and a stream."""

    def __init__(self, entry: Entry, function: Callable[..., Any]) -> None:
        self._function = function
        self._values = _VALUES.get(entry.name, tuple)
        operator_class = getattr(sys.modules[entry.module], entry.class_name, None)
        self._indices = getattr(operator_class, "active_implementation_indices", None)

    def accepts(self, call: Call) -> bool:
        built_for_device = self._indices is None or bool(self._indices(call.platform.device_type))
        return built_for_device and meets_preconditions(call)

    def run(self, args: Arguments) -> None:
        self._function(*self._values(args), stream=current_handle(args[0].device))


class CoreKernel:
    """An `infinicore` function. It takes only its own tensors, and works on its own stream."""

    def __init__(self, entry: Entry, function: Callable[..., Any]) -> None:
        self._name = entry.name
        self._function = function
        self._values = _VALUES.get(entry.name, tuple)
        self._core = sys.modules["infinicore"]

    def accepts(self, call: Call) -> bool:
        has_dtypes = all(hasattr(self._core, spec.dtype) for spec in call.tensors)
        return call.platform.vendor in CORE_VENDORS[self._name] and has_dtypes and meets_preconditions(call)

    def run(self, args: Arguments) -> None:
        lent = [_bridge.lend(self._core, arg) if isinstance(arg, torch.Tensor) else arg for arg in self._values(args)]
        _bridge.run_theirs(self._core, args[0].device, lambda: self._call(lent))

    def _call(self, args: list[Any]) -> None:
        if self._name in ("paged_caching", "kv_caching"):
            k, v, where, k_cache, v_cache = args
            self._function(k_cache, v_cache, k, v, where)
            return
        *inputs, out = args
        if self._name == "rope":
            algos = sys.modules["infinicore.nn.functional"].RopeAlgo
            inputs[-1] = algos.GPT_J if inputs[-1] else algos.GPT_NEOX
        self._function(*inputs, out=out)
