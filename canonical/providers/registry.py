"""Find providers by name, and import their packages on first need."""

import functools
import importlib
from collections.abc import Iterable
from importlib.metadata import EntryPoint, entry_points
from typing import NamedTuple

from infinishim.canonical.providers.provider import Provider
from infinishim.dispatch.dispatcher import report_once

ENTRY_POINT_GROUP = "infinishim.providers"

UPSTREAM = "infiniops"

BUILT_IN = {
    "native": "native",
    "fa2": "fa2",
    "fa3": "fa3",
    "fa4": "fa4",
    "torch": "torch_varlen",
    "fla": "fla",
    "ascend": "ascend",
    "iluvatar": "iluvatar",
    UPSTREAM: "infiniops",
    "sdpa": "sdpa",
}
"""Provider name to module."""


class Status(NamedTuple):
    version: str = ""
    problem: str = ""
    """Why the provider cannot run in this process; empty if it can."""


@functools.cache
def _plugins() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP) if point.name not in BUILT_IN}


def shadowed() -> list[tuple[str, str]]:
    """The name and target of each entry point that is ignored because a built-in has its name."""
    return [(point.name, point.value) for point in entry_points(group=ENTRY_POINT_GROUP) if point.name in BUILT_IN]


def plugin_names() -> tuple[str, ...]:
    return tuple(sorted(_plugins()))


def names() -> tuple[str, ...]:
    return (*BUILT_IN, *plugin_names())


def require_known(wanted: Iterable[str], argument: str = "providers") -> None:
    for name in wanted:
        if name not in BUILT_IN and name not in _plugins():
            raise ValueError(f"{argument} names {name!r}; needs names from {', '.join(names())}")


@functools.cache
def _find(name: str) -> Provider | str:
    if name in BUILT_IN:
        return importlib.import_module(f"{__package__}.{BUILT_IN[name]}").PROVIDER
    point = _plugins()[name]
    try:
        provider = point.load()
        if not isinstance(provider, Provider) or provider.name != name:
            raise TypeError(f"it is not a Provider named {name!r}")
    except Exception as error:
        problem = f"its entry point {point.value} is broken: {type(error).__name__}: {error}"
        report_once(name, problem)
        return problem
    return provider


def provider(name: str) -> Provider | None:
    """The provider of a known name, without importing its package. None for a broken plugin."""
    found = _find(name)
    return found if isinstance(found, Provider) else None


@functools.cache
def status(name: str) -> Status:
    """Import a provider's package. One that is installed but fails to import is reported."""
    found = _find(name)
    if isinstance(found, str):
        return Status(problem=found)
    try:
        return Status(version=found.load())
    except ModuleNotFoundError as error:
        return Status(problem=f"{error.name} is not installed" if error.name else str(error))
    except Exception as error:
        problem = f"it fails to load: {type(error).__name__}: {error}"
        report_once(name, problem)
        return Status(problem=problem)


def forget() -> None:
    """Look for plugins and packages again on next need."""
    for cached in (_plugins, _find, status):
        cached.cache_clear()
