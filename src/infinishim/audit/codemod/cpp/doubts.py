"""Decline a C++ site unless the name that it calls is sure to be the operator, and the new name is free."""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from typing import NamedTuple

from infinishim.audit.codemod.cpp.call import CppCall
from infinishim.audit.codemod.cpp.draft import successor_of
from infinishim.audit.codemod.cpp.includes import Includes
from infinishim.audit.codemod.cpp.source import MEMBER_ACCESS, Block, CppSource
from infinishim.audit.codemod.fixer import decline
from infinishim.routing.catalogue import Entry

_OPENED = re.compile(r"\bnamespace\s+(?:\w+\s*::\s*)*(\w+)\s*\{")
_SPECIALISED = re.compile(r"template\s*<\s*>\s*(?:inline\s+)?void\s[\w:\s]*Operator\s*<[\w:\s]*?(\w+)\s*>\s*::\s*Call")
_AFTER_A_NEW_TYPE = ("{", ":", "final", ",", ">", "=")


class Definitions:
    """What the scanned C++ defines."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.namespaces: set[str] = set()
        self.replaced: set[str] = set()
        """The operators whose `Call` it specialises, as a test double does."""
        for text in texts:
            self.namespaces.update(_OPENED.findall(text))
            self.replaced.update(_SPECIALISED.findall(text))


class _Declaration(NamedTuple):
    at: int
    meaning: str
    """The last word of what it aliases; empty for a type of its own."""


class Doubts:
    """Of one file."""

    def __init__(self, source: CppSource, includes: Includes, definitions: Definitions) -> None:
        self._source, self._includes, self._definitions = source, includes, definitions
        self._meanings = cache(self._find_meanings)
        self._is_own = cache(self._has_another_use)

    def check(self, call: CppCall, entry: Entry) -> None:
        source, new = self._source, successor_of(entry).class_name
        at = call.opening - 3 - (source.token(call.opening - 3) == ">")
        word, qualifier = source.tokens[at], source.tokens[call.first : at]
        if not source.block_of[at].dependent.isdisjoint([word, *qualifier]):
            raise decline("template", "a template's parameter chooses the operator; needs it named at its call")
        if macro := next((each for each in (word, new) if each in source.macros), None):
            raise decline("macro", f"{macro} is a macro here; needs to be the operator")
        is_upstreams = qualifier[-4:] == ["infini", "::", "ops", "::"]
        if not is_upstreams and self._meanings(word, *self._homes(word, at, bool(qualifier))) - {entry.class_name}:
            raise decline(
                "ambiguous", f"{word} is declared as something else too; needs one meaning", "call it by its full name"
            )
        if replaced := self._definitions.replaced & {entry.class_name, new}:
            raise decline("probed", f"the project defines its own {min(replaced)}::Call; needs to change with the call")
        if any(self._is_named(new, arm) for arm in source.other_arms(at)):
            raise decline(
                "probed",
                f"another branch of the #if uses {new}, so this call may be its fallback",
                "remove this branch when no build needs it",
            )
        is_open = self._opens_ops or (not qualifier and word == entry.class_name and word not in self._declarations)
        if is_open and self._is_own(new) and not self._includes.has_operator(str(entry.successor), at):
            raise decline(
                "name-taken",
                f"the file has a {new} of its own, which `using namespace` would confuse with the new operator",
                "rename it, or remove the `using namespace`",
            )

    def _homes(self, word: str, at: int, is_qualified: bool) -> tuple[Block, Block | None]:
        """The innermost block around a token that declares `word`, and the function around the token."""
        block = self._source.block_of[at]
        function, homes = block.function, self._declaring[word]
        while block.outer and (is_qualified or block not in homes):
            block = block.outer
        return block, function

    def _find_meanings(self, word: str, home: Block, function: Block | None) -> set[str]:
        """In every branch of the preprocessor, and in every class and namespace within `home`."""
        declared = self._declarations.get(word, [])
        within = declared[bisect.bisect(declared, (home.opening,)) : bisect.bisect(declared, (home.stop,))]
        return {meaning for at, meaning in within if self._source.block_of[at].function in (None, function)}

    @cached_property
    def _declaring(self) -> dict[str, set[Block]]:
        each = self._declarations.items()
        return defaultdict(set, {word: {self._source.block_of[at] for at, _ in places} for word, places in each})

    @cached_property
    def _declarations(self) -> dict[str, list[_Declaration]]:
        found = defaultdict(list)
        for word, declaration in self._find_declarations():
            found[word].append(declaration)
        return dict(found)

    def _find_declarations(self) -> Iterator[tuple[str, _Declaration]]:
        source = self._source
        for at, token in enumerate(source.tokens):
            if token in ("class", "struct", "typename") and source.token(at + 2) in _AFTER_A_NEW_TYPE:
                yield source.token(at + 1), _Declaration(at, "")
            elif token in ("using", "typedef") and ";" in (words := source.tokens[at : at + 64])[2:]:
                *_, before, last = words[: words.index(";", 2)]
                word, meaning = (last, before) if token == "typedef" else (words[1] if words[2] == "=" else last, last)
                yield word, _Declaration(at, meaning)

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for at, token in enumerate(self._source.tokens):
            places[token].append(at)
        return places

    def _is_named(self, word: str, span: range) -> bool:
        places = self._places[word]
        return bisect.bisect_left(places, span.start) < bisect.bisect_left(places, span.stop)

    @cached_property
    def _opens_ops(self) -> bool:
        statements = (" ".join(self._source.tokens[at : at + 8]) for at in self._places["using"])
        return any(re.match(r"using namespace [^;]*\bops ;", each) for each in statements)

    def _has_another_use(self, word: str) -> bool:
        """By its bare name, and not as an operator."""
        token = self._source.token
        return any(token(at - 1) not in MEMBER_ACCESS and token(at + 2) != "Call" for at in self._places[word])
