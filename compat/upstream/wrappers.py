"""Put wrappers in the place of upstream's operators, supply those that it lacks, and undo both."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch.compiler import is_compiling

from infinishim.canonical.providers import registry
from infinishim.canonical.providers.infiniops import library
from infinishim.compat.infinicore import _bridge
from infinishim.compat.upstream.kernels import CoreKernel, OpsKernel
from infinishim.core import policy
from infinishim.core.errors import NoProviderError
from infinishim.routing.catalogue import ENTRIES, OPS, Entry
from infinishim.routing.ledger.muting import muted
from infinishim.routing.operators import route_named
from infinishim.routing.route import ROUTES

_COMPAT = __name__.rsplit(".", 2)[0]
_MISSING = object()
_TORCH_BEGAN_CPU_ONLY = torch.accelerator.current_accelerator() is None

_replaced: dict[tuple[ModuleType, str], tuple[Any, Any]] = {}
"""By module and name: what was there, and what we put in its place."""


class Wrapper(wrapt.CallableObjectProxy):
    """One of upstream's functions, with its name, docstring and signature. `_routed` says what a call does."""

    def __init__(self, wrapped: Callable[..., Any], entry: Entry) -> None:
        super().__init__(wrapped)
        self._self_entry = entry
        self._self_stand_in = _stand_in(entry, entry.name)
        self._self_retired = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A proxy that passed for a function would have torch.compile trace upstream's code instead."""
        return type(self)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Pickle by name, as a function does, so that it can be handed to a child process."""
        return _look_up, (self._self_entry.module, self._self_entry.name)

    def __copy__(self) -> "Wrapper":
        return self

    def __deepcopy__(self, memo: object) -> "Wrapper":
        return self


def _routed(function: Callable[..., Any], entry: Entry) -> Wrapper:
    stand_in = _stand_in(entry, entry.name)
    core = None if entry.module == OPS else sys.modules["infinicore"]
    is_upstreams_own = entry.kind == "current" and _serves_this_machine(entry)

    class Routed(Wrapper):  # a closure, so that torch.compile need read no attribute through the proxy
        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return stand_in(*args, **kwargs)
            if self._self_retired or (is_upstreams_own and not policy.current().binds_upstream):
                return function(*args, **kwargs)
            if (core is not None and _bridge.is_recording(core)) or (
                _TORCH_BEGAN_CPU_ONLY and _is_out_of_reach(args[0] if args else next(iter(kwargs.values()), None))
            ):
                _refuse_if_invariant(entry)
                return function(*args, **kwargs)
            return stand_in(*args, **kwargs)

    return Routed(function, entry)


def _refuse_if_invariant(entry: Entry) -> None:
    if policy.current().batch_invariant:
        raise NoProviderError(
            f"{entry.qualified}: only upstream's kernel can take a call that it records in a graph, or one on a device "
            "that this torch lacks; needs batch_invariant=False, as that kernel makes no such promise"
        )


def _serves_this_machine(entry: Entry) -> bool:
    """Whether the build has a canonical operator for torch's accelerator or, without one, for the CPU."""
    if entry.name == "flash_attn_varlen_func":  # on torch's operators alone, it aborts on a block table
        return library.kernel(entry.name, _main_device()) is not None
    return bool(library.implementations(entry.name, _main_device()))


def _main_device() -> str:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator.type if accelerator else "cpu"


def _is_out_of_reach(tensor: Any) -> bool:
    """Whether this is upstream's tensor on an accelerator, while torch is a build that has none."""
    if isinstance(tensor, torch.Tensor) or not hasattr(tensor, "device"):
        return False
    return tensor.device.type != "cpu" and torch.accelerator.current_accelerator() is None


def _look_up(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _stand_in(entry: Entry, name: str) -> Any:
    return _look_up(f"{_COMPAT}.{entry.module}", name)


def _homes(entry: Entry) -> list[ModuleType]:
    """The loaded modules in which upstream offers an operator."""
    parent = "infinicore.ops" if entry.module == "infinicore" else entry.module
    names = dict.fromkeys((entry.module, parent, f"{parent}.{entry.name}"))
    return [sys.modules[name] for name in names if sys.modules.get(name) is not None]


def _replace(module: ModuleType, name: str, original: Any, replacement: Any) -> None:
    _replaced[module, name] = original, replacement
    setattr(module, name, replacement)


def _wrapper_for(entry: Entry, function: Callable[..., Any]) -> Wrapper:
    for original, wrapper in _replaced.values():
        if original is function and wrapper._self_entry is entry:
            return wrapper
    if entry.kind != "current":
        kernel = OpsKernel if entry.module == OPS else CoreKernel
        route_named(entry.qualified).fall_back_on(kernel(entry, muted(function, entry)))
    return _routed(function, entry)


def _wrap(entry: Entry) -> None:
    for module in _homes(entry):
        found = getattr(module, entry.name, None)
        if callable(found) and (module, entry.name) not in _replaced:
            function = found.__wrapped__ if isinstance(found, Wrapper) else found  # re-exported since wrapped
            _replace(module, entry.name, function, _wrapper_for(entry, function))


def _supply(module: ModuleType, entry: Entry) -> None:
    """A build has only the operators that have a kernel for its devices, and a release may have retired one."""
    if not hasattr(module, entry.name) and (module, entry.name) not in _replaced:
        for name in (entry.name, entry.class_name):
            if not hasattr(module, name):
                _replace(module, name, _MISSING, _stand_in(entry, name))


def _hold_canonical_operators() -> None:
    """Until there is a policy to hold them to, they stay upstream's own, and cost nothing more."""
    policy.on_binding.clear()
    for entry in ENTRIES:
        if entry.module == OPS and entry.kind == "current":
            _wrap(entry)


def _decide_afresh() -> None:
    """The provider `infiniops` has come or gone."""
    registry.status.cache_clear()
    for route in list(ROUTES.values()):
        route.dispatcher.clear_cache()


def wrap(package: str) -> None:
    """Wrap the legacy operators in the modules of upstream's `package` that are loaded. Idempotent."""
    before = len(_replaced)
    entries = [entry for entry in ENTRIES if entry.module.startswith(package)]
    for entry in entries:
        if entry.kind != "current":
            _wrap(entry)
    if package != OPS:
        return
    for entry in entries:
        if entry.kind == "current" and not _serves_this_machine(entry):
            _wrap(entry)
        _supply(sys.modules[OPS], entry)
    if len(_replaced) > before:
        _decide_afresh()
        policy.on_binding.append(_hold_canonical_operators)
        if policy.process_policy().binds_upstream or policy.current().binds_upstream:
            _hold_canonical_operators()


def restore() -> None:
    """Undo every `wrap`. A wrapper that someone still holds calls upstream from now on."""
    policy.on_binding.clear()
    for (module, name), (original, replacement) in _replaced.items():
        if isinstance(replacement, Wrapper):
            replacement._self_retired = True
            route_named(replacement._self_entry.qualified).fall_back_on(None)
        if vars(module).get(name) is not replacement:
            continue  # someone has patched it since, and will want to undo that themselves
        if original is _MISSING:
            delattr(module, name)
        else:
            setattr(module, name, original)
    _replaced.clear()
    _decide_afresh()
