"""Find the legacy operators that a C++ file uses. Every branch of the preprocessor is read but `#if 0`."""

import bisect
import dataclasses
import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from infinishim.audit.scan.cpp_blind_spots import blind_spots
from infinishim.audit.scan.cpp_guards import Branches
from infinishim.audit.scan.cpp_lexer import END_OF_DIRECTIVE, tokenize
from infinishim.audit.scan.cpp_scopes import Alias, Name, Scope, class_head, name_ending_at
from infinishim.audit.scan.findings import EXCUSE, LEGACY, Comment, Finding, Findings, Mention, Use, excuse
from infinishim.audit.scan.spellings import COMMON, ENTRY_POINTS
from infinishim.routing.catalogue import CATALOGUE, OPS, Entry

_OPS = ("infini", "ops")
_CORE = ("infinicore", "op")
_NAMESPACES = (_OPS, _OPS[:1], _CORE, _CORE[:1])


def _words(entry: Entry) -> tuple[str, ...]:
    return (entry.class_name,) if entry.kind == "deprecated" else (entry.name, f"{entry.name}_", entry.cpp_class)


WORDS = {word: entry for entry in LEGACY for word in _words(entry)}

_STEMS = "|".join(entry.name for entry in LEGACY if entry.kind == "entry-point")
_LEGACY_HEADER = re.compile(rf"_infinilm\b.*\.\w+[\">]$|infinicore/ops/({_STEMS})\.hpp")
_METHODS = {"deprecated": ("Call", "Make"), "entry-point": ("execute",)}
_BEFORE_AN_EXPRESSION = frozenset(("return", "co_return", "co_await", "else", "do", "new", "throw", "case"))
_LONGEST = 500
"""Tokens in a statement's head or an argument list. Broken source must not make the scan quadratic."""

_ENTRY_POINTS = [entry for entry in LEGACY if entry.kind == "entry-point"]
_BACKENDS = {f"{entry.name}_impl": entry for entry in _ENTRY_POINTS}
_SUCCESSORS = {entry: CATALOGUE[f"{OPS}.{entry.successor}"].class_name for entry in LEGACY if entry.twin is entry}
_CANONICAL = frozenset(_SUCCESSORS.values())
_NARROWER = frozenset(("FlashAttnWithKvcache", "FlashAttnVarlenFunc", "RotaryEmbedding", "TopkSoftmax"))
"""Replacements that take fewer layouts. Beside any other, a legacy call is no fallback but more work."""

# `in` is far faster than a regular expression, but finds "rope" in "property" and "Infinilm" in "InfinilmModel".
_SUFFIXES = (
    (b"Infinilm", re.compile(rb"Infinilm(?:(?<=[a-z]Infinilm)|\b)")),
    (b"_infinilm", re.compile(rb"_infinilm(?<=[a-z]_infinilm)\b")),
)
_NAMES = [
    (word.encode(), re.compile(rf"{word}(?<!\w{word})(_impl|_)?\b".encode()))
    for entry in _ENTRY_POINTS
    for word in (entry.name, entry.cpp_class)
]
_IN_CORE = re.compile(rb"(?:op|nn)\s*::|infinicore")
_CALLED = re.compile(rf"""\b(?:{"|".join(sorted(ENTRY_POINTS - COMMON.keys()))})\s*(?:\(|"\))|\w::execute\b""".encode())
"""A header may open InfiniCore's namespace, or give it another name."""


def may_hold_a_site(data: bytes) -> bool:
    """A site cannot be written without its operator's name, so most files need no parsing."""
    data = data.replace(b"\\\n", b"").replace(b"\\\r\n", b"") if b"\\" in data else data
    if b"\0" in data or any(word in data and ending.search(data) for word, ending in _SUFFIXES):
        return True
    if b"10infinicore2op" in data:  # in a mangled symbol
        return True
    endings = {ending for word, whole in _NAMES if word in data for ending in whole.findall(data)}
    return b"_" in endings or (bool(endings) and any(cue.search(data) for cue in (_IN_CORE, _CALLED)))


@dataclasses.dataclass(eq=False)
class CppFinding(Finding):
    function: Name = ()
    """The function that holds it, with its namespaces."""
    serves: Entry | None = None
    """The InfiniCore entry point in whose definition or backend it stands."""
    guarded: bool = False
    """An `if` chooses between this call and one of the canonical operator."""


@dataclasses.dataclass
class CppFindings(Findings):
    implements: set[Entry] = dataclasses.field(default_factory=set)
    """The entry points that the file defines, or holds or registers a backend of."""
    defines: set[Entry] = dataclasses.field(default_factory=set)
    calls_canonical: bool = False
    exports: dict[str, Entry] = dataclasses.field(default_factory=dict)
    """Aliases of operators that the file uses itself, and that reach the files which include it."""
    doubts: list[Mention] = dataclasses.field(default_factory=list)
    """Places that may hide a site."""


class CppScan:
    """Of one file, whose lines end in "\\n". `included` are the `namespaces` of its headers, the nearest first."""

    def __init__(self, text: str, included: Sequence[Scope] = ()) -> None:
        self.findings = CppFindings()
        self._tokens, self._offsets, comments = tokens = tokenize(text + "\n")
        self._lines = text.split("\n")
        self._starts = [0, *itertools.accumulate(len(line) + 1 for line in self._lines)]
        aliases = {name: alias for scope in reversed(included) for name, alias in scope.aliases.items()}
        opened = tuple(dict.fromkeys(name for scope in included for name in scope.opened))
        self._scopes = [Scope("namespace", aliases=aliases, opened=opened)]
        self._branches: list[int] = []  # the depth of braces at each open #if
        self._aliases: list[tuple[Alias, Entry]] = []
        self._in_directive = False
        self._statement = 0  # the index of its first token
        self._brace = (0, 0)  # the index of the last "{", and of the statement that it stands in
        self._calls: dict[Entry, dict[int, CppFinding]] = defaultdict(dict)  # by the index of the first token
        self._canonical: dict[str, list[int]] = defaultdict(list)
        self._doubts = list(blind_spots(text, tokens))
        self._unresolved: list[int] = []  # uses of an entry point's name that nothing here leads to InfiniCore
        self._declared: set[str] = set()
        self._walk()
        self._mark_guarded()
        for alias, entry in self._aliases:  # one that this file never uses is there for the files that include it
            if alias.is_used:
                self._include(alias.at)
            else:
                self._add(entry, alias.at, alias.at, None)
        self.findings.sites.sort(key=lambda site: (site.line, site.column))
        excuses = [self._comment(*each) for each in comments if EXCUSE.search(each[1])]
        excuse(self.findings.sites, excuses)
        self._note_doubts(excuses)
        operators = dict(self._aliases)
        for name, alias in self._scopes[0].aliases.items():
            if alias.is_used and alias in operators and name not in WORDS:
                self.findings.exports[name] = operators[alias]

    @property
    def namespaces(self) -> Scope:
        """The names of upstream's namespaces that a file which includes this one gets."""
        scope = self._scopes[0]
        aliases = {name: alias for name, alias in scope.aliases.items() if alias.name in _NAMESPACES}
        return Scope("namespace", aliases=aliases, opened=tuple(name for name in scope.opened if name in _NAMESPACES))

    def _mark_guarded(self) -> None:
        paired = [entry for entry in self._calls if _SUCCESSORS.get(entry) in _NARROWER.intersection(self._canonical)]
        branches = Branches(self._tokens if paired else ())
        for entry in paired:
            calls = self._calls[entry]
            for at in branches.alternatives(list(calls), self._canonical[_SUCCESSORS[entry]]):
                calls[at].guarded = True

    def _note_doubts(self, excuses: list[Comment]) -> None:
        self._doubts += [
            (self._offsets[at], f"{self._tokens[at]} is not traced to infinicore::op")
            for at in self._unresolved
            if self._tokens[at] not in self._declared
        ]
        excused = {comment.last_line + 1 if comment.stands_alone else comment.line for comment in excuses}
        doubts = {Mention(self._position(offset)[0], what) for offset, what in self._doubts}
        self.findings.doubts = sorted(doubt for doubt in doubts if doubt.line not in excused)

    def _walk(self) -> None:
        resume = 0
        for at, token in enumerate(self._tokens):
            if at < resume:
                continue
            if token in WORDS or token in self._scopes[-1].aliases:
                self._name(at)
            elif token in _CANONICAL:
                self._note_if_called(token, at)
            elif token in ("{", "}", ";") and not self._in_directive:
                if token == "{":
                    self._scopes.append(self._scopes[-1].enter(self._head(at)))
                    self._brace = (at, self._statement)
                    self._note_if_serving()
                elif token == "}" and len(self._scopes) > 1:
                    self._leave()
                self._statement = self._brace[1] if token == "}" and self._closes_a_value(at) else at + 1
            elif token in ("using", "typedef", "namespace"):
                resume = self._declaration(at)
            elif token[0] == "#" and not self._in_directive and len(token) > 1:
                resume = self._directive(at)
            elif token == END_OF_DIRECTIVE:
                self._in_directive = False
                self._statement = at + 1

    def _note_if_called(self, canonical: str, at: int) -> None:
        if self._token(at + 1) == "::" and self._token(at + 2) in _METHODS["deprecated"]:
            self._canonical[canonical].append(at)
            self.findings.calls_canonical = True

    def _note_if_serving(self) -> None:
        if served := self._served():
            self.findings.implements.add(served)
            if _BACKENDS.keys().isdisjoint(self._scopes[-1].namespace):
                self.findings.defines.add(served)

    def _served(self) -> Entry | None:
        """The entry point whose definition or backend this is."""
        scope = self._scopes[-1]
        words = (*scope.namespace, *scope.function)
        if words[:2] != _CORE:
            return None
        found = (_BACKENDS.get(word) or (WORDS.get(word) if scope.function else None) for word in words[2:])
        return next((entry for entry in found if entry and entry.kind == "entry-point"), None)

    def _closes_a_value(self, at: int) -> bool:
        """Such as a default argument or a member's initialiser, after which a function's head goes on."""
        is_flat = self._statement == self._brace[0] + 1
        return is_flat and self._scopes[-1].kind != "code" and self._token(at + 1) in (")", ",", "{")

    def _head(self, at: int) -> list[str]:
        return self._tokens[max(self._statement, at - _LONGEST) : at]

    def _token(self, at: int) -> str:
        return self._tokens[at] if 0 <= at < len(self._tokens) else ";"

    def _leave(self) -> None:
        inner = self._scopes.pop()
        if inner.kind != "code":  # its aliases can be reached from outside, by a qualified name or a method
            self._change(aliases={**inner.aliases, **self._scopes[-1].aliases})

    def _change(self, **changes: Any) -> None:
        self._scopes[-1] = dataclasses.replace(self._scopes[-1], **changes)

    def _directive(self, at: int) -> int:
        """Returns the index at which to read on."""
        self._in_directive = True
        directive = self._tokens[at]
        if directive == "#include" and _LEGACY_HEADER.search("".join(self._until(at, END_OF_DIRECTIVE))):
            self._include(at)
        elif directive == "#define":
            self._note_if_a_namespace(at + 1)
        elif directive.startswith("#if"):
            self._branches.append(len(self._scopes))
        elif directive.startswith("#el") and self._branches:  # each branch may open the same brace
            del self._scopes[self._branches[-1] :]
        elif directive == "#endif" and self._branches:
            self._branches.pop()
        if directive in ("#if", "#elif") and self._tokens[at + 1 : at + 3] == ["0", END_OF_DIRECTIVE]:
            self._in_directive = False
            return self._end_of_branch(at)
        return at

    def _note_if_a_namespace(self, macro: int) -> None:
        """As in `#define OPS infini::ops`."""
        scope, body = self._scopes[-1], self._until(macro, END_OF_DIRECTIVE)
        if (name := scope.expand(tuple(word for word in body if word != "::"))) in _NAMESPACES:
            self._change(aliases={**scope.aliases, self._tokens[macro]: Alias(name, macro + len(body))})

    def _end_of_branch(self, at: int) -> int:
        """The index of the directive that ends the branch which opens at `at`."""
        depth = 0
        for index in range(at + 1, len(self._tokens)):
            token = self._tokens[index]
            if not depth and token.startswith(("#el", "#endif")):
                return index
            depth += token.startswith("#if") - (token == "#endif")
        self._doubts.append((self._offsets[at], "`#if 0` never ends, so the rest of the file was not read"))
        return len(self._tokens)

    def _until(self, at: int, last: str) -> list[str]:
        """The tokens after `at`, up to `last`."""
        return list(itertools.takewhile(last.__ne__, map(self._token, range(at + 1, at + 64))))

    def _declaration(self, at: int) -> int:
        """Note an alias or a `using namespace`. Returns the index at which to read on."""
        words, scope = self._until(at, ";"), self._scopes[-1]
        last = at + len(words)
        if self._tokens[at] == "typedef":
            last -= 1
            alias, first = self._token(last + 1), at + 1
        elif words[1:2] == ["="]:
            alias, first = words[0], at + 3
        elif self._tokens[at] == "using":
            alias, first = self._token(last), at + 1 + (words[:1] == ["namespace"])
        else:
            return at
        if last < first or not self._token(last).isidentifier():
            return at
        name, start = name_ending_at(self._tokens, last)
        if start != first or name[-2:-1] == name[-1:]:  # the latter inherits constructors
            return at
        name = scope.expand(name)
        if words[0] == "namespace":
            self._change(opened=(*scope.opened[-16:], *scope.candidates(name)[: len(scope.namespace) + 1]))
            return last + 1
        entry = self._entry(name)
        if entry and not self._is_inside(entry):
            made = Alias((_OPS if entry.kind == "deprecated" else _CORE) + name[-1:], last)
            self._aliases.append((made, entry))
            self._change(aliases={**scope.aliases, alias: made})
        elif not {*_OPS, *_CORE, *_CANONICAL}.isdisjoint(name[-1:]) or alias in scope.aliases or alias in WORDS:
            self._change(aliases={**scope.aliases, alias: Alias(name, last, scope.namespace)})
        return at + len(words) + 1

    def _entry(self, name: Name) -> Entry | None:
        entry = WORDS.get(name[-1])
        if entry is None:
            return None
        home = _OPS if entry.kind == "deprecated" else _CORE
        # A header may hold the `using namespace`. Only an entry point's bare name is too common to take on trust.
        if name[:-1] == home[1:] or (len(name) == 1 and entry.kind == "deprecated"):
            return entry
        return entry if (*home, name[-1]) in self._scopes[-1].candidates(name) else None

    def _is_inside(self, entry: Entry) -> bool:
        """Whether this is the operator's own definition, or that of a backend derived from it."""
        scope = self._scopes[-1]
        at_home = entry.kind == "deprecated" or scope.namespace[:2] == _CORE or scope.owners >= set(_CORE)
        return at_home and not scope.owners.isdisjoint(_words(entry))

    def _name(self, at: int) -> None:
        scope = self._scopes[-1]
        written, first = name_ending_at(self._tokens, at)
        before = self._token(first - 1)
        if before in (".", "->", "~", "namespace"):
            return
        is_alias = written[-1] in scope.aliases and (len(written) == 1 or written[-1] not in WORDS)
        name = scope.expand(written[-1:] if is_alias else written)
        if name[-1] not in WORDS:
            return self._note_if_called(name[-1], at) if name[-1] in _CANONICAL else None
        entry, word = WORDS[name[-1]], name[-1]
        after = at + 1
        if self._token(after) == ">" and self._token(first - 2) == "Operator":  # Operator<X>::Call
            after += 1
            first = name_ending_at(self._tokens, first - 2)[1]
        is_method = self._token(after) == "::" and self._token(after + 1) in _METHODS[entry.kind]
        after += 2 * is_method
        opening = self._arguments_after(after)
        if not self._entry(name):
            if is_method and entry.kind == "deprecated":
                what = f"{'::'.join(written)} is not traced to infini::ops"
                self.findings.untraced.append(Mention(self._place(at)[0], what))
            elif entry.twin and entry.kind == "entry-point":
                self._note_unresolved(entry, first, at, is_method, opening)
        elif word == entry.cpp_class and self._token(after) == "::" and self._token(after + 1).endswith("dispatcher"):
            self.findings.implements.add(entry)
        elif self._is_use(entry, word, first, after, is_method, opening):
            self._add(entry, first, at, opening)

    def _note_unresolved(self, entry: Entry, first: int, at: int, is_method: bool, opening: int | None) -> None:
        """A header's alias or `using namespace`, or a macro, may make this name InfiniCore's."""
        word, before = self._tokens[at], self._token(first - 1)
        if word == entry.cpp_class:
            is_use = is_method and self._scopes[-1].kind == "code"
        elif before == ">" or (before.isidentifier() and before not in _BEFORE_AN_EXPRESSION):
            self._declared.add(word)
            return
        else:
            is_macro_argument = before == "(" and self._token(first - 2).isupper() and entry.name != "rope"
            is_use = is_macro_argument or (opening is not None and self._scopes[-1].kind == "code")
        if is_use:
            self._unresolved.append(at)

    def _is_use(self, entry: Entry, word: str, first: int, after: int, is_method: bool, opening: int | None) -> bool:
        """As opposed to a declaration, a definition, or a namespace or variable of the same name."""
        before, following = self._token(first - 1), self._token(after)
        in_code = self._in_directive or self._scopes[-1].kind == "code"
        is_bare = "::" not in self._tokens[first:after]
        after_type = before == ">" or (before.isidentifier() and before not in _BEFORE_AN_EXPRESSION)
        if before in ("*", "&"):  # operators in an expression, and part of a type elsewhere
            head = self._head(first)
            after_type = "template" in head or ("=" not in head and "return" not in head and "if" not in head)
        if opening is not None and after_type and (not in_code or is_bare or before == "void"):
            return False
        if entry.kind == "deprecated" and is_method:
            return True
        if self._is_inside(entry):
            return False
        if entry.kind == "deprecated":
            head = self._head(after)
            is_member = following == "::" and (not in_code or self._token(after + 1) == word)
            is_specialised = not in_code and "Operator" in head
            if class_head(head) is not None and ":" in head and not (is_specialised or is_bare):
                return self._scopes[-1].namespace[:1] != _OPS[:1]  # a base, but not of one of upstream's backends
            return not (is_member or is_specialised or class_head(head) is not None or before == "::")
        if word == entry.cpp_class:
            is_made = self._scopes[-1].kind == "code" and not is_bare and following != "::"
            return is_method or is_made
        return following != "::" and (opening is not None or not is_bare)

    def _arguments_after(self, at: int) -> int | None:
        """The index of the bracket that opens a call here, past any template arguments."""
        if self._token(at) == "<":
            depth = 0
            for index in range(at, at + 64):
                depth += {"<": 1, ">": -1}.get(self._token(index), 0)
                if not depth:
                    at = index + 1
                    break
        return at if self._token(at) == "(" else None

    def _add(self, entry: Entry, first: int, last: int, opening: int | None) -> None:
        arguments = ""
        if opening is not None:
            depth = 0
            for last in range(opening, min(opening + _LONGEST, len(self._tokens))):
                depth += {"(": 1, ")": -1}.get(self._tokens[last], 0)
                if not depth:
                    break
            arguments = _joined(self._tokens[opening + 1 : last])
        line, column = self._place(first)
        use: Use = "reference" if opening is None else "call"
        site = CppFinding(entry, use, line, column, self._place(last)[0], arguments, serves=self._served())
        site.end_column = self._place(last)[1] + len(self._tokens[last])
        site.function = (*self._scopes[-1].namespace, *self._scopes[-1].function)
        self.findings.sites.append(site)
        if opening is not None:
            self._calls[entry][first] = site

    def _include(self, at: int) -> None:
        line = self._place(at)[0]
        self.findings.includes.append(Mention(line, self._lines[line - 1].strip()))

    def _place(self, at: int) -> tuple[int, int]:
        return self._position(self._offsets[at])

    def _position(self, offset: int) -> tuple[int, int]:
        line = bisect.bisect_right(self._starts, offset)
        return line, offset - self._starts[line - 1] + 1

    def _comment(self, offset: int, text: str) -> Comment:
        line = self._position(offset)[0]
        alone = self._lines[line - 1].strip() == text.partition("\n")[0].strip()
        return Comment(line, line + text.count("\n"), alone)


def _joined(tokens: list[str]) -> str:
    """With a space after each comma and between words, and no other."""
    pairs = itertools.pairwise(["", *tokens])
    return "".join(" " * (a == "," or (a[-1:].isalnum() and b[0].isalnum())) + b for a, b in pairs)
