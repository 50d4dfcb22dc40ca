"""Read the call at a site: its callee, its arguments and the comments that belong to each."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from infinishim.audit.codemod.cpp.source import MEMBER_ACCESS, CppSource
from infinishim.audit.codemod.fixer import decline
from infinishim.audit.scan.cpp_lexer import END_OF_DIRECTIVE
from infinishim.audit.text import count

_REMARK = re.compile(r"(?:[ \t]*/\*(?:(?!\*/)[^\r\n])*\*/)*(?:[ \t]*//[^\r\n]*)?(?=[ \t]*[\r\n])")
_OUTSIDE_TEMPLATE_ARGUMENTS = frozenset(("?", "|", "=", ";", ")"))
_STARTS_A_CLAUSE = frozenset(("case", "default", "?", ":", ";", "{", "}"))
_UNEVALUATED = frozenset(("decltype", "noexcept", "sizeof", "typeid"))
_ACCESSORS = frozenset(("tensor", "value", "data", "get", "at", "size", "Tensor", ">"))
"""Calls whose results own no storage. The last closes the arguments of a cast or of `std::optional`."""


class Argument(NamedTuple):
    """In the source: gap, lead, text, tail, a comma, remark."""

    span: range
    gap: str
    """White space."""
    lead: str
    text: str
    tail: str
    remark: str
    """A comment that ends the comma's line."""


@dataclass
class CppCall:
    source: CppSource
    first: int
    opening: int
    closing: int
    arguments: list[Argument]

    @property
    def callee(self) -> range:
        return range(self.first, self.opening)

    @property
    def ending(self) -> str:
        """The white space before the closing bracket."""
        before = self.source.text[self.source.end(self.closing - 1) : self.source.offsets[self.closing]]
        return before[len(before.rstrip()) :]

    def words(self, argument: Argument) -> list[str]:
        return self.source.tokens[argument.span.start : argument.span.stop]

    @property
    def is_statement(self) -> bool:
        source, before = self.source, self._before()
        if source.token(self.closing + 1) != ";" or self.closing + 1 in source.in_brackets:
            return False
        if source.token(before) == ")":
            return source.token(source.partner.get(before, 0) - 1) in ("if", "constexpr", "for", "while")
        if source.token(before) == ":":
            earlier = (source.token(at) for at in range(before - 1, before - 32, -1))
            return next(filter(_STARTS_A_CLAUSE.__contains__, earlier), "") in ("case", "default")
        return source.token(before) in (";", "{", "}", "else", "do")

    @property
    def stands_in_block(self) -> bool:
        """So that more statements may be put before it. A pragma, such as OpenMP's, binds to one statement."""
        source, before = self.source, self._before()
        is_bound = "#pragma" in source.tokens[max(before, 0) : self.first]
        return self.is_statement and source.token(before) in (";", "{", "}") and not is_bound

    @property
    def ends_block(self) -> bool:
        """So that what is declared before it is seen by nothing else, and no jump can cross that."""
        return self.stands_in_block and self.source.token(self.closing + 2) == "}"

    @property
    def is_unevaluated(self) -> bool:
        source = self.source
        earlier = range(max(self.first - 64, 0), self.first)
        operands = (at + 1 for at in earlier if source.tokens[at] in _UNEVALUATED and source.tokens[at + 1] == "(")
        return any(source.partner.get(opening, 0) > self.first for opening in operands)

    def _before(self) -> int:
        """The token before the call in every build, or -1."""
        at = self.first - 1
        while self.source.token(at) == END_OF_DIRECTIVE and (directive := self.source.directive_at(at)):
            if self.source.tokens[directive.first].startswith(("#el", "#endif")):
                return -1
            at = directive.first - 1
        return at

    def is_inert(self, argument: Argument) -> bool:
        """Whether it may be evaluated twice, or never: a literal, a variable or a member. Capitals may be a macro."""
        words = self.words(argument)
        if len(words) == 1 and not words[0].isidentifier():
            return True
        is_path = all(word.isidentifier() for word in words[::2]) and set(words[1::2]) <= set(MEMBER_ACCESS)
        has_macro = any(word in self.source.macros or (len(word) > 1 and word.isupper()) for word in words)
        return words == ["{", "}"] or (is_path and not has_macro)

    def may_view_a_temporary(self, argument: Argument) -> bool:
        """Whether a tensor's storage may last only to the end of the statement, as in `view(x->contiguous())`."""
        source = self.source
        return any(
            source.tokens[at] in ("(", "{")
            and source.token(at - 1) not in _ACCESSORS
            and (source.token(at - 1).isidentifier() or source.token(at - 1) in (")", "]", "}"))
            and source.partner.get(at) != argument.span[-1]
            for at in argument.span[1:]
        )


def read_call(source: CppSource, first: int, counts: Sequence[int], longest: float = math.inf) -> CppCall:
    """The call whose callee starts at token `first`, and which has one of these numbers of arguments."""
    opening = next((at for at in range(first, first + 80) if source.token(at) == "("), first)
    closing = source.partner.get(opening)
    last = closing or next((at for at in range(opening, opening + 500) if source.token(at) == ";"), opening)
    if source.has_directive(range(first, last)):
        raise decline("macro", "a preprocessor directive stands inside the call; needs one list of arguments")
    if closing is None or closing - opening > longest:
        raise decline("signature", "its brackets never close", "correct the call")
    for templates in (True, False):
        ends = [opening, *_commas(source, opening, closing, templates), closing]
        if len(ends) - 1 in counts and all(b - a > 1 for a, b in itertools.pairwise(ends)):
            return CppCall(source, first, opening, closing, _arguments(source, ends))
    words = [source.tokens[at + 1 : min(end, at + 5)] for at, end in itertools.pairwise(ends)]
    if any(source.tokens[end - 3 : end] == ["."] * 3 for end in ends[1:]):
        raise decline("template", "it expands a parameter pack; needs its arguments spelled out")
    if macro := next((each[0] for each in words if each and len(each[0]) > 1 and each[0].isupper()), None):
        raise decline("macro", f"{macro} seems to stand for several arguments; needs them spelled out")
    seen = len(ends) - 1 if closing > opening + 1 else 0
    needed = " or ".join(map(str, counts))
    raise decline("signature", f"it has {count(seen, 'argument')}; needs {needed}", "correct the call")


def _commas(source: CppSource, opening: int, closing: int, templates: bool) -> list[int]:
    """With `templates`, a `<` opens template arguments if its `>` is followed as those are."""
    commas: list[int] = []
    angles: list[int] = []  # how many commas stood before each
    at = opening + 1
    while at < closing:
        token = source.tokens[at]
        if token == ",":
            commas.append(at)
        elif token == "<" and templates and source.tokens[at - 1].isidentifier():
            angles.append(len(commas))
        elif token == ">" and angles:
            before = angles.pop()
            if source.tokens[at + 1] in ("(", "{", "::", ">", ",", ")"):
                del commas[before:]
        elif token in _OUTSIDE_TEMPLATE_ARGUMENTS:
            angles.clear()
        at = max(source.partner.get(at, at), at) + 1
    return commas


def _arguments(source: CppSource, ends: list[int]) -> list[Argument]:
    text, arguments = source.text, []
    start = source.end(ends[0])
    for before, end in itertools.pairwise(ends):
        span = range(before + 1, end)
        space = text[start : source.offsets[span[0]]]
        tail = text[source.end(span[-1]) : source.offsets[end]]
        start, remark = source.end(end), ""
        if end == ends[-1]:
            ends_line = "\n" in tail[len(tail.rstrip()) :].replace("\r", "\n")
            tail, remark = ("", tail.rstrip()) if ends_line else (tail.rstrip(), "")
        elif found := _REMARK.match(text, start, source.offsets[end + 1]):
            start, remark = found.end(), found[0]
        lead = space.lstrip()
        arguments.append(Argument(span, space[: len(space) - len(lead)], lead, source.spelled(span), tail, remark))
    return arguments
