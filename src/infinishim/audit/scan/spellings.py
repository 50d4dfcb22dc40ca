"""The dotted names under which Python code can reach a legacy operator."""

from collections.abc import Iterator

from infinishim.audit.scan.findings import LEGACY
from infinishim.routing.catalogue import CORE, FUNCTIONAL, Entry

SHIM = "infinishim.compat."
FALLBACKS = "infinishim.legacy"


def _spellings(entry: Entry) -> Iterator[str]:
    names = [entry.qualified]
    if entry.kind == "deprecated":
        names.append(f"{entry.module}.{entry.class_name}")
        yield f"{FALLBACKS}.{entry.name}"
    elif entry.module == CORE:
        names.append(f"{CORE}.ops.{entry.name}.{entry.name}")
    elif entry.module == FUNCTIONAL:
        names.append(f"{entry.qualified}.{entry.name}")
    yield from names
    yield from (SHIM + name for name in names)


SPELLINGS = {name: entry for entry in LEGACY for name in _spellings(entry)}

MODULES = frozenset(name.rpartition(".")[0] for name in SPELLINGS)


def starred(module: str) -> set[str]:
    """The names that `from module import *` binds and that are, or lead to, a legacy operator."""
    prefix = f"{module}."
    return {name[len(prefix) :].partition(".")[0] for name in SPELLINGS if name.startswith(prefix)}
