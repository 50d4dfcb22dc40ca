"""Which of a module's names the other scanned modules rely on, so that its imports can be edited safely."""

import ast
import contextlib
import os
from collections.abc import Iterator, Sequence
from functools import cached_property

from infinishim.audit.scan.python import parse
from infinishim.audit.scan.python_names import Names, imported
from infinishim.audit.scan.source import UnreadableError, decode, read_bytes, unix_lines
from infinishim.audit.scan.spellings import MODULES
from infinishim.audit.scan.walk import CPP


class Exports:
    """A module is known by the last word of its name, so a namesake errs on the safe side."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self._taken: dict[str, set[tuple[str, str]]] = {}

    def is_used(self, path: str, name: str) -> bool:
        """Whether another module may get `name` from the one at `path`, by name or through a star."""
        stem = os.path.splitext(os.path.basename(path))[0]
        if stem == "__init__":
            stem = os.path.basename(os.path.dirname(path))
        for other, text in self._texts.items():
            if other != path and stem in text and name in text:
                if other not in self._taken:
                    self._taken[other] = _taken_by(text)
                if (stem, name) in self._taken[other]:
                    return True
        return False

    @cached_property
    def _texts(self) -> dict[str, str]:
        texts = {}
        for path in self._paths:
            if not path.lower().endswith(CPP):
                with contextlib.suppress(UnreadableError):
                    texts[path] = unix_lines(decode(read_bytes(path), python=True).text)
        return texts


def _taken_by(text: str) -> set[tuple[str, str]]:
    """Each name that this source takes from a module, after the last word of that module."""
    try:
        parts = [dotted.rpartition(".") for dotted in _dotted_names(Names(parse(text)))]
    except (UnreadableError, RecursionError):
        return set()
    return {(module.rpartition(".")[2], name) for module, _, name in parts if module not in MODULES}


def _dotted_names(names: Names) -> Iterator[str]:
    stars = [each.module for each in names.imports if isinstance(each, ast.ImportFrom) and each.names[0].name == "*"]
    for statement in names.imports:
        yield from (dotted for _, dotted in imported(statement))
    for node in names.parents:
        if isinstance(node, ast.Name):
            yield from (f"{module}.{node.id}" for module in stars)
        elif isinstance(node, ast.Attribute):
            yield from (f"{meaning.name}.{node.attr}" for meaning in names.meanings(node.value))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value  # as in patch("module.name")
            if isinstance(call := names.parents[node], ast.Call) and call.args[1:2] == [node]:  # as in setattr
                yield from (f"{meaning.name}.{node.value}" for meaning in names.meanings(call.args[0]))
