"""The dotted names under which Python code can reach a legacy operator."""

import re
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

LAYERS = frozenset(
    f"{shim}{CORE}.{inner}.RoPE"
    for shim in ("", SHIM)
    for inner in ("nn", "nn.modules", "nn.modules.rope", "lib._infinicore")
)
"""The class that calls the `rope` entry point on its user's behalf."""

MODULES = frozenset(name.rpartition(".")[0] for name in SPELLINGS)

DEPRECATED = frozenset(
    name for entry in LEGACY if entry.kind == "deprecated" for name in (entry.name, entry.class_name) if name
)
ENTRY_POINTS = frozenset(entry.name for entry in LEGACY if entry.kind == "entry-point")
WORDS = DEPRECATED | ENTRY_POINTS
IN_PLACE = frozenset(f"{name}_" for name in ENTRY_POINTS)
"""As InfiniCore's extension module names the forms that write to an argument."""

COMMON = {"rope": 4, "random_sample": 5}
"""The entry points whose names other libraries use too, with the fewest arguments that a call of ours has."""


def _mangled(name: str, before: str = "") -> str:
    return f"{name}(?<={before}{len(name)}{name})"


_CLASSES = {entry.cpp_class for entry in LEGACY if entry.kind == "entry-point"}
SYMBOL = re.compile(
    "|".join(
        [
            *(_mangled(name) for name in sorted(DEPRECATED)),
            *(_mangled(name, "10infinicore2op") for name in sorted(ENTRY_POINTS | IN_PLACE | _CLASSES)),
        ]
    )
)
"""An operator inside the name that a C++ compiler gives to a function, which `ctypes` or `dlsym` can look up."""
NAMED = re.compile(
    rf"(?:\b(?:{'|'.join(sorted(WORDS - COMMON.keys()))}|infinicore\b[\w.:]{{0,40}}\b(?:{'|'.join(COMMON)}))_?\b"
    rf"|{SYMBOL.pattern})"
)
"""An operator in text that cannot be parsed."""
EMBEDDED = re.compile("|".join(sorted(DEPRECATED, reverse=True)))
"""A deprecated name anywhere in a longer one, such as a C wrapper's."""
FOREIGN = ("ctypes", "cffi")
OURS = re.compile("|".join(["infini", "Infinilm", *sorted(ENTRY_POINTS - COMMON.keys())]))

OWN = "<own>"
"""Where a name ends that the project itself defines."""


def starred(module: str) -> set[str]:
    """The names that `from module import *` binds and that are, or lead to, a legacy operator."""
    prefix = f"{module}."
    return {name[len(prefix) :].partition(".")[0] for name in SPELLINGS if name.startswith(prefix)}
