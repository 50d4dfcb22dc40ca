"""Follow a dotted name through the project's own modules, to learn whether it ends at a legacy operator."""

import ast
import functools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from infinishim.audit.scan.python import parse
from infinishim.audit.scan.python_names import Names
from infinishim.audit.scan.python_text import without_tables
from infinishim.audit.scan.source import UnreadableError, decode, read_bytes, unix_lines
from infinishim.audit.scan.spellings import LAYERS, OURS, OWN, SPELLINGS

_LONGEST = 32
"""Of a dotted name, in words. An import cycle could lengthen one for ever."""


class _Module(NamedTuple):
    values: dict[str, set[str]]
    """What each top-level name may stand for: a dotted name, `OWN`, or "" if unknown."""
    stars: list[str]


def _read(path: str) -> _Module:
    try:
        text = unix_lines(decode(read_bytes(path), python=True).text)
        names = Names(parse(without_tables(text, OURS) if "import" in text else ""), through_stars=True)
        values: dict[str, set[str]] = defaultdict(set)
        for name, bindings in names.module.bindings.items():
            for binding in bindings:
                if isinstance(binding.value, ast.expr):
                    values[name].update("" if each.called_at else each.name for each in names.meanings(binding.value))
                else:
                    values[name].add(binding.value or (OWN if hasattr(binding.node, "decorator_list") else ""))
    except (UnreadableError, RecursionError):
        return _Module({}, [])
    return _Module(dict(values), names.stars)


class Modules:
    """Reads a module only when a name leads into it, whether or not it was scanned."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self._read = functools.cache(_read)
        self._exists = functools.cache(lambda stem: os.path.isfile(f"{stem}.py") or os.path.isdir(stem))
        self._is_file = functools.cache(os.path.isfile)
        self._traced: dict[tuple[str, str], set[str]] = {}

    def trace(self, path: str, name: str) -> set[str]:
        """Where `name`, imported by the file at `path`, may end: at a spelling of ours, at `OWN`, or at ""."""
        folder = os.path.dirname(path)
        if name in SPELLINGS or name in LAYERS or name in ("", OWN):
            return {name}
        if (folder, name) not in self._traced:
            self._traced[folder, name] = set()
            words = name.lstrip(".").split(".")
            places = self._places(folder, name) if len(words) < _LONGEST else []
            self._traced[folder, name] = {end for place in places for end in self._enter(place, words)} or {""}
        return self._traced[folder, name]

    @functools.cached_property
    def _roots(self) -> dict[str, list[str]]:
        """For each name of a top-level module or package among the scanned files, the folders that hold one."""
        stems = set()
        for path in self._paths:
            stem = path.removesuffix(".py")
            while stem not in stems:
                stems.add(stem)
                stem = os.path.dirname(stem)
        roots = defaultdict(list)
        for folder, name in map(os.path.split, sorted(stems)):
            if os.path.join(folder, "__init__") not in stems:
                roots[name].append(folder)
        return roots

    def _places(self, folder: str, name: str) -> list[str]:
        """The folders in which the import system would look for the first word of `name`."""
        if level := len(name) - len(name.lstrip(".")):
            return [os.path.normpath(os.path.join(folder, *[".."] * (level - 1)))]
        first = name.partition(".")[0]
        while folder != os.path.dirname(folder):
            stem = os.path.join(folder, first)
            is_module = self._is_file(f"{stem}.py") or self._is_file(os.path.join(stem, "__init__.py"))
            if is_module and not self._is_file(os.path.join(folder, "__init__.py")):
                return [folder]
            folder = os.path.dirname(folder)
        return self._roots.get(first, [])[:_LONGEST]

    def _enter(self, stem: str, words: list[str]) -> Iterator[str]:
        """Follow `words` from the package or module at `stem`, which is its path without a suffix."""
        if not words:
            return
        path = os.path.join(stem, "__init__.py")
        if not os.path.isfile(path):
            path = f"{stem}.py"
        module = self._read(path)
        inner = os.path.join(stem, words[0])
        if self._exists(inner):
            yield from self._enter(inner, words[1:])
        for value in module.values.get(words[0], ()):
            if value in ("", OWN):
                yield "" if words[1:] else value
            else:
                yield from self.trace(path, ".".join([value, *words[1:]]))
        if words[0] not in module.values and not self._exists(inner):
            for star in module.stars:
                yield from filter(None, self.trace(path, star + ".".join(words)))
