"""A module's text with its own line ends, and edits to it. What no edit covers stays byte for byte."""

import ast
import bisect
import itertools
import re
from functools import cache, cached_property

from infinishim.audit.codemod.outcome import Edit
from infinishim.audit.scan.python import PythonScan, comments
from infinishim.audit.scan.python_names import end, start
from infinishim.audit.scan.python_text import without_tables
from infinishim.audit.scan.source import unix_lines

_NAME_IN_QUOTES = re.compile(r"""["'][^\W\d]""")


def lines_of(text: str) -> list[str]:
    """Split as Python does, and not also at form feeds as `str.splitlines` does."""
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)


def without_numbers(text: str) -> str:
    """To be parsed: with "\\n" for line ends, and without its large tables of numbers. Nothing else moves."""
    return without_tables(unix_lines(text), _NAME_IN_QUOTES)


def _identifiers(tree: ast.AST) -> set[str]:
    """Every name that is read or bound anywhere in `tree`."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Global | ast.Nonlocal):
            names.update(node.names)
        elif not isinstance(node, ast.keyword):
            names.update(getattr(node, key, "") for key in ("id", "arg", "name", "rest"))
    return names


def unused_name(wanted: str, *taken: set[str]) -> str:
    candidates = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(2)))
    return next(name for name in candidates if not any(name in names for names in taken))


class Document:
    def __init__(self, text: str) -> None:
        self.text = text
        code = without_numbers(text)
        self.scan = PythonScan(code)
        self._parsed = code.split("\n")
        self.identifiers = cache(_identifiers)
        self._lines = lines_of(text)
        self._starts = [0, *itertools.accumulate(map(len, self._lines))]
        self.width = min(max(88, *(len(line.rstrip()) for line in self._lines)), 120)
        """How long a line may be here."""

    def start(self, node: ast.AST) -> int:
        return self._offset(*start(node))

    def end(self, node: ast.AST) -> int:
        return self._offset(*end(node))

    def _offset(self, line: int, bytes_in: int) -> int:
        text = self._parsed[line - 1]
        return self._starts[line - 1] + (bytes_in if text.isascii() else len(text.encode()[:bytes_in].decode()))

    def after_line(self, line: int) -> int:
        return self._starts[line]

    def source(self, node: ast.AST) -> str:
        return self.text[self.start(node) : self.end(node)]

    def lead(self, node: ast.AST) -> str:
        """What stands before `node` on its line."""
        return self.text[self._starts[start(node)[0] - 1] : self.start(node)]

    def begins_a_line(self, node: ast.AST) -> bool:
        """And not one that a backslash joins to the line above."""
        above = self._lines[start(node)[0] - 2] if start(node)[0] > 1 else ""
        return not self.lead(node).strip() and not above.rstrip("\r\n").endswith("\\")

    def indent(self, node: ast.AST) -> str:
        lead = self.lead(node)
        return lead[: len(lead) - len(lead.lstrip())]

    def newline(self, node: ast.AST) -> str:
        """The line end in use at `node`."""
        lines = reversed(self._lines[max(start(node)[0] - 2, 0) : start(node)[0]])
        return next((line[len(line.rstrip("\r\n")) :] for line in lines if line[-1] in "\r\n"), "\n")

    @cached_property
    def step(self) -> str:
        """One level of indentation."""
        bodies = (getattr(node, "body", None) for node in self.scan.tree.body)
        return next(filter(None, (self.indent(body[0]) for body in bodies if body)), "    ")

    def comments_in(self, first: int, last: int) -> list[Edit]:
        return self._comments[bisect.bisect(self._comments, (first,)) : bisect.bisect(self._comments, (last,))]

    def stands_alone(self, comment: Edit) -> bool:
        line = bisect.bisect(self._starts, comment.start) - 1
        return not self.text[self._starts[line] : comment.start].strip()

    @cached_property
    def _comments(self) -> list[Edit]:
        found = ((self._starts[t.start[0] - 1] + t.start[1], t.string) for t in comments(unix_lines(self.text)))
        return [Edit(offset, offset + len(text), text) for offset, text in found]
