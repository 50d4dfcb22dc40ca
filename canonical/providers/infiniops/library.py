"""Find the installed InfiniOps, and tell its own operators from those that `install()` has put there."""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

_NAME = "infini.ops"

# Its own kernels, then a linked library's. The rest are torch's operators, which gain nothing and take less.
_INDICES = (0, 16)


class Kernel(NamedTuple):
    function: Callable[..., None]
    options: dict[str, int]
    """The keywords that select it."""


def _is_upstreams(thing: Any, attribute: str) -> bool:
    return thing is not None and not str(getattr(thing, attribute, "")).startswith("infinishim.")


def imported() -> ModuleType | None:
    """Upstream's module, if it has been imported."""
    module = sys.modules.get(_NAME)
    return module if _is_upstreams(module, "__name__") else None


def load() -> str:
    if _NAME not in sys.modules:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(_NAME)
    module = imported()
    if module is None:
        raise ModuleNotFoundError(name="InfiniOps")
    return f"InfiniOps in {os.path.dirname(getattr(module, '__file__', None) or '')}"


@functools.cache
def would_clash() -> bool:
    """Whether a native InfiniCore is installed. Each has its own `libinfinirt.so`, and the second fails to import."""
    try:
        found = importlib.util.find_spec("infinicore")
    except ValueError:  # a module made by hand
        return False
    return bool(found and found.origin and os.path.isdir(os.path.join(os.path.dirname(found.origin), "lib")))


def implementations(name: str, device_type: str) -> list[int]:
    """The indices under which the installed build itself has an operator for a kind of device."""
    module = imported()
    function = getattr(module, name, None)
    if not _is_upstreams(getattr(function, "__wrapped__", function), "__module__"):
        return []
    operator = getattr(module, name.title().replace("_", ""), None)
    ask = getattr(operator, "active_implementation_indices", None)
    return list(ask(device_type)) if ask else [0]


def kernel(name: str, device_type: str) -> Kernel | None:
    """The installed build's kernel for a canonical operator on a kind of device, if it has one."""
    active = implementations(name, device_type)
    index = next((index for index in _INDICES if index in active), None)
    if index is None:
        return None
    function = getattr(imported(), name)
    if hasattr(function, "_self_stand_in"):  # `install()` has wrapped it
        function = function.__wrapped__
    return Kernel(function, {} if index == active[0] else {"implementation_index": index})
