"""A C++ file's tokens, with their brackets, directives and functions. Offsets are those of the text as it was saved."""

import bisect
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from infinishim.audit.scan.cpp_lexer import END_OF_DIRECTIVE, tokenize
from infinishim.audit.scan.cpp_scopes import class_head, function_name

MEMBER_ACCESS = (".", "->", "::")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_LONGEST_HEAD = 500


@dataclass(eq=False)
class Branch:
    """One arm of an `#if`, or the whole file."""

    start: int
    stop: int
    outer: "Branch | None" = None
    arms: list["Branch"] = field(default_factory=list, repr=False)
    """All those of its `#if`."""

    def holds(self, at: int) -> bool:
        return self.start <= at < self.stop


class Directive(NamedTuple):
    first: int
    last: int
    """The index of its `END_OF_DIRECTIVE`."""
    branch: Branch
    """The one in force after it."""
    is_nested: bool
    """In braces."""


@dataclass(eq=False)
class Block:
    """What a pair of braces holds, with the head before them."""

    head: int
    opening: int
    stop: int
    function: "Block | None" = None
    """The outermost function that it is, or is in."""
    dependent: frozenset[str] = frozenset()
    """Type parameters of the templates around it, and what their heads declare with those types."""
    outer: "Block | None" = None
    facts: dict[str, set[str]] = field(default_factory=dict)


class CppSource:
    def __init__(self, text: str) -> None:
        self.text = text
        # Of the same length, so that offsets hold for both.
        unix = text.replace("\\\r\n", " \\\n").replace("\r\n", " \n").replace("\r", "\n") + "\n"
        self.tokens, self.offsets, comments = tokenize(unix)
        self._comments = [offset for offset, _ in comments]
        self._lines = [0, *itertools.accumulate(len(line) + 1 for line in unix.split("\n"))]
        self.partner: dict[int, int] = {}
        """From each bracket to the other of its pair."""
        self.directives: list[Directive] = []
        self.blocks: list[Block] = []
        self.block_of: list[Block] = []
        """For each token."""
        self.in_brackets: set[int] = set()
        """The semicolons that end no statement, as in a `for`."""
        self._read()
        self._directive_starts = [directive.first for directive in self.directives]

    def _read(self) -> None:
        tokens = self.tokens
        blocks, branches = [Block(0, -1, len(tokens))], [Branch(0, len(tokens))]
        depths: list[int] = []  # of braces, at each open #if
        brackets: list[int] = []
        statement, directive = 0, None
        for at, token in enumerate(tokens):
            self.block_of.append(blocks[-1])
            if token in ("(", "[") or (token == "{" and directive is not None):
                brackets.append(at)
            elif token in (")", "]") or (token == "}" and directive is not None):
                if brackets and _CLOSERS[tokens[brackets[-1]]] == token:
                    self._pair(brackets.pop(), at)
            elif token == END_OF_DIRECTIVE and directive is not None:
                word, arms = tokens[directive], branches[-1].arms
                if word.startswith(("#el", "#endif")) and depths:
                    branches.pop().stop = directive
                    depth = depths.pop()
                    if word != "#endif":  # each branch may open the same brace
                        del blocks[depth:]
                if word.startswith(("#if", "#el")):
                    branches.append(Branch(at, len(tokens), branches[-1], arms if word.startswith("#el") else []))
                    branches[-1].arms.append(branches[-1])
                    depths.append(len(blocks))
                self.directives.append(Directive(directive, at, branches[-1], len(blocks) > 1))
                while brackets and brackets[-1] > directive:
                    brackets.pop()
                statement, directive = at + 1 if statement == directive else statement, None
            elif directive is not None:
                continue
            elif token[0] == "#" and len(token) > 1:
                directive = at
            elif token == "{":
                blocks.append(self._enter(blocks[-1], max(statement, at - _LONGEST_HEAD), at))
                statement = at + 1
            elif token == "}" and len(blocks) > 1:
                block = blocks.pop()
                block.stop = at + 1
                self._pair(block.opening, at)
                statement = block.head if self.token(at + 1) in (")", ",", "{") else at + 1  # after a value
            elif token == ";" and brackets and brackets[-1] > blocks[-1].opening:
                self.in_brackets.add(at)
            elif token == ";":
                statement = at + 1

    def _pair(self, opening: int, closing: int) -> None:
        self.partner[opening], self.partner[closing] = closing, opening

    def _enter(self, outer: Block, head: int, opening: int) -> Block:
        block = Block(head, opening, len(self.tokens), outer.function, outer.dependent, outer)
        if outer.function is None:
            words = self.tokens[head:opening]
            if "template" in words:
                block.dependent = _dependent(words, outer.dependent)
            elif outer.dependent:
                block.dependent = _declared_with(words, outer.dependent)
            if "namespace" not in words and words[-2:-1] != ["extern"] and class_head(words) is None:
                block.function = block
            self.blocks.append(block)
        return block

    def token(self, at: int) -> str:
        return self.tokens[at] if 0 <= at < len(self.tokens) else ""

    def end(self, at: int) -> int:
        return self.offsets[at] + len(self.tokens[at])

    def spelled(self, span: range) -> str:
        return self.text[self.offsets[span[0]] : self.end(span[-1])]

    def token_at(self, line: int, column: int) -> int:
        return bisect.bisect_left(self.offsets, self._lines[line - 1] + column - 1)

    def has_comment(self, start: int, end: int) -> bool:
        return bisect.bisect_left(self._comments, start) < bisect.bisect_left(self._comments, end)

    def directive_at(self, at: int) -> Directive | None:
        index = bisect.bisect(self._directive_starts, at) - 1
        return self.directives[index] if index >= 0 and at <= self.directives[index].last else None

    def other_arms(self, at: int) -> Iterator[range]:
        """Of each `#if` around a token."""
        index = bisect.bisect(self._directive_starts, at) - 1
        branch = self.directives[index].branch if index >= 0 else None
        while branch:
            yield from (range(arm.start, arm.stop) for arm in branch.arms if arm is not branch)
            branch = branch.outer

    def has_directive(self, span: range) -> bool:
        starts = self._directive_starts
        return bisect.bisect_left(starts, span.start) < bisect.bisect_left(starts, span.stop)

    def line_at(self, offset: int) -> range:
        """The offsets of a whole line, with its end."""
        line = bisect.bisect(self._lines, offset)
        return range(self._lines[line - 1], min(self._lines[line], len(self.text)))

    def column(self, offset: int) -> int:
        return offset - self.line_at(offset).start

    def indent(self, offset: int) -> str:
        start = self.line_at(offset).start
        lead = self.text[start : min(offset, start + 200)]
        return lead[: len(lead) - len(lead.lstrip(" \t"))]

    def newline(self, offset: int) -> str:
        """The line end in use there."""
        line = self.line_at(offset)
        for stop in (line.stop, line.start):
            if end := re.search(r"\r\n\Z|[\r\n]\Z", self.text[max(stop - 2, 0) : stop]):
                return end[0]
        return "\n"

    def step(self, at: int) -> str:
        """One level of indentation, as the function around a token has it."""
        function = self.block_of[at].function
        if function is None:
            return "    "
        outer, inner = (self.indent(self.offsets[each]) for each in (function.head, function.opening + 1))
        return inner[len(outer) :] or "    "

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(self.tokens)

    @cached_property
    def macros(self) -> set[str]:
        return {self.token(each.first + 1) for each in self.directives if self.tokens[each.first] == "#define"}

    def is_taken(self, name: str, at: int) -> bool:
        """Whether a new local at a token must have another name."""
        return name in self.macros or name in self.names_around(at)

    def names_around(self, at: int) -> set[str]:
        """Those that the function around a token uses or declares, less the names of members."""
        block = self.block_of[at].function or self.block_of[at]
        if "names" not in block.facts:
            span = range(block.head, block.stop)
            block.facts["names"] = {self.tokens[each] for each in span if self.token(each - 1) not in MEMBER_ACCESS}
        return block.facts["names"]

    def is_configured(self, name: str, at: int) -> bool:
        """Whether, at a token, this variable or function may give a config with an implementation other than 0."""
        block = self.block_of[at].function or self.block_of[at]
        if "fresh" not in block.facts:
            block.facts["fresh"] = {
                self.token(each + 1)
                for each in range(block.opening + 1, block.stop)
                if self.tokens[each] == "Config" and "".join(self.tokens[each + 2 : each + 5]).startswith((";", "{};"))
            }
        places = self._configured.get(name, ())
        return block in places if name in block.facts["fresh"] else bool(places)

    @cached_property
    def _configured(self) -> dict[str, set[Block]]:
        """The variables that select an implementation other than 0, and the functions that do, with where."""
        found: dict[str, set[Block]] = defaultdict(set)
        for at, token in enumerate(self.tokens):
            if token == "set_implementation_index" and self.tokens[at + 2 : at + 4] != ["0", ")"]:
                block = self.block_of[at].function or self.block_of[at]
                for name in (self.token(at - 2), *function_name(self.tokens[block.head : max(block.opening, 0)])[-1:]):
                    found[name].add(block)
        return found


def _dependent(head: list[str], known: frozenset[str]) -> frozenset[str]:
    words = [word for word in head if word != "."]  # of a pack
    parameters = {
        name
        for key, name, after in zip(words, words[1:], words[2:], strict=False)
        if key in ("typename", "class") and after in (",", ">", "=") and name.isidentifier()
    }
    return _declared_with(head, known | parameters)


def _declared_with(head: list[str], types: frozenset[str]) -> frozenset[str]:
    """`types`, and the function's parameters that are of one of them."""
    words = [word for word in head if word not in ("const", "&", "*", ".")]
    return types | {name for kind, name in itertools.pairwise(words) if kind in types and name.isidentifier()}
