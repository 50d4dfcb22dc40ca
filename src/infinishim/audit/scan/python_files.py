"""Scan a project's Python modules and notebooks, parsing only those that may reach a legacy operator."""

import contextlib
import functools
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple

from infinishim.audit.scan import notebook
from infinishim.audit.scan.findings import Findings, Mention
from infinishim.audit.scan.languages import Language
from infinishim.audit.scan.modules import Modules
from infinishim.audit.scan.python import PythonScan
from infinishim.audit.scan.python_text import LARGE, as_python_reads, without_comments, without_tables, words_in
from infinishim.audit.scan.source import MAX_BYTES, PointerError, UnreadableError, decode, read_bytes, unix_lines
from infinishim.audit.scan.spellings import COMMON, EMBEDDED, ENTRY_POINTS, FOREIGN, IN_PLACE, NAMED, OURS, SYMBOL
from infinishim.routing.ledger.records import source_digest


def _whole(words: Set[str]) -> list[tuple[str, re.Pattern[str]]]:
    """`in` is far faster than a regular expression, but finds "rope" in "property"."""
    return [(word, re.compile(rf"{word}(?<!\w{word})_?\b")) for word in sorted(words)]


_ENTRY_POINTS = _whole(ENTRY_POINTS | {"RoPE"})
_SUFFIXES = [(word, re.compile(rf"{word}(?<=[a-z]{word})\b")) for word in ("_infinilm", "Infinilm")]
"""As the end of a longer name, which InfiniLM's own `_infinilm` module and `InfinilmModel` are not."""
_FRAGMENT = re.compile(r"""(?:_infinilm|Infinilm)["']""")
_LOOKS_INSIDE = {
    "getattr(": re.compile(r"""getattr\(\s*(?:\w+\.)*(\w+)\s*,(?!\s*["']\w+["']\s*[,)])"""),
    "vars(": re.compile(r"vars\(\s*(?:\w+\.)*(\w+)"),
    "getmembers(": re.compile(r"getmembers\(\s*(?:\w+\.)*(\w+)"),
    "attrgetter(": re.compile(r"attrgetter\(.{0,200}?\)\(\s*(?:\w+\.)*(\w+)"),
    "methodcaller(": re.compile(r"methodcaller\(.{0,200}?\)\(\s*(?:\w+\.)*(\w+)"),
    "modules[": re.compile(r"""modules\[["'](?:\w+\.)*(\w+)"""),
    "import_module(": re.compile(r"""import_module\(f?["'](?:\w+\.)*(\w+)"""),
    "eval(": re.compile(r"""\b(\w+)\.["'{%]"""),
    "exec(": re.compile(r"""\b(\w+)\.["'{%]"""),
    "globals(": re.compile(r"\b(\w+) import \*"),
    ".__dict__": re.compile(r"\b(\w+)\.__dict__"),
    ".__getattribute__": re.compile(r"\b(\w+)\.__getattribute__"),
}
"""Each finds the last word of an object whose members are taken by a computed name."""
_COMPUTES_A_NAME = re.compile(
    r"""getattr\b(?!\([^,(]{1,200},\s*["']\w+["']\s*[,)])|vars\(|getmembers\(|__dict__|getter\("""
)
_TAKES_A_NAMESAKE = [(f".{word}", re.compile(rf"\.{word}(?<!\bself\.{word})\b(?![(.]| import| ?=)")) for word in COMMON]
"""As in `partial(backend.rope, ...)`, where neither the name nor any arguments tell whose it is."""
_OPENS_A_PATH = re.compile(r"""["']infini(?:\.ops|core)[\w.]*[.:]["'{%]""")
_RUNS_TEXT = re.compile(r"(?<![\w.])(?:exec|eval)\s*\(")
_SPELLS_A_MODULE = re.compile(r"""["']infini(?:\.ops|core)[\w.]*["']""")
_DEFINES = re.compile(r"/infinicore/(?:ops|nn/functional)/(\w+)\.py$")
_HOLDERS = ("ops", "infinicore", "functional", "infini")
_IMPORT = re.compile(r"^[ \t]*(?:import|from) [\w., ]*", re.MULTILINE)
_LIBRARY = re.compile(r"infini(?:core|shim)?\b")
_MENTIONS_A_HOLDER = re.compile("|".join(_HOLDERS))
_RENAMES_A_HOLDER = [
    re.compile(rf"(?:{'|'.join(_HOLDERS)}) as (\w+)"),
    re.compile(rf"""\b(\w+) *(?::[^=\n]{{1,80}})?= *(?:[\w.]+\(["'])?(?:\w+\.)*(?:{"|".join(_HOLDERS)})\b(?![.(])"""),
]


class Found(NamedTuple):
    lines: list[str]
    digest: str
    findings: Findings


def _names_ours(text: str) -> bool:
    """Whether it spells an operator's name beyond doubt, so that it must be parsed."""
    if any(word in text and ending.search(text) for word, ending in _SUFFIXES):
        return True
    return "infinicore" in text and any(word in text and whole.search(text) for word, whole in _ENTRY_POINTS)


def _may_reach_ours(text: str) -> bool:
    """Whether it may get an operator from another module, or by a name that it computes."""
    found = {word for word, whole in _ENTRY_POINTS if word in text and whole.search(text)}
    if found and len(text) > LARGE:  # too costly to parse for a comment's sake
        text = without_comments(text)
        found = {word for word, whole in _ENTRY_POINTS if whole.search(text)}
    if found - {*COMMON, "RoPE"} or (found and not {*found, *IN_PLACE}.isdisjoint(words_in(text))):
        return True
    if "infini" in text and _OPENS_A_PATH.search(text):
        return True
    if ("_Z" in text and SYMBOL.search(text)) or (any(word in text for word in FOREIGN) and EMBEDDED.search(text)):
        return True
    if ("__doc__" in text or "getdoc" in text) and _RUNS_TEXT.search(text):
        return True
    return any(word in text for word, _ in _SUFFIXES) and bool(_FRAGMENT.search(text))


class PythonFiles:
    """Adds to `unreadable` the files that name an operator and cannot be scanned, and to `unscanned` those that may."""

    def __init__(
        self, languages: Mapping[str, Language | None], unreadable: dict[str, str], unscanned: dict[str, str]
    ) -> None:
        self._languages, self._unreadable, self._unscanned = languages, unreadable, unscanned
        self._paths = sorted(path for path, language in languages.items() if language in ("python", "notebook"))
        self._modules = Modules(self._paths)
        self._found: dict[str, Found] = {}
        self._exported: set[str] = set()
        self._looking_into: dict[str, set[str]] = defaultdict(set)
        self._importers: list[str] = []
        self._computes = False
        """Whether a file read so far takes some member by a computed name, or by one that other libraries use too."""
        self._held: set[str] = set()

    def scan(self) -> dict[str, Found]:
        for path in self._paths:
            self._scan_file(path)
        if self._importers and (self._looking_into or self._computes):
            holders = self._holders()
            self._held = holders if self._computes else set()
            lookers = {path for holder in holders for path in self._looking_into.get(holder, ())}
            for path in sorted(lookers.union(self._naming_bare(holders))):
                self._scan_file(path, set())
        # A module that gives an operator another name makes every file that uses that name worth reading.
        known, aliases = set(ENTRY_POINTS), defaultdict(set)
        while new := {name for name in self._exported - known if not NAMED.fullmatch(name)}:
            known |= new
            self._exported.clear()
            users = set()
            for name in new:
                for path in self._users.get(name, ()):
                    aliases[path].add(name)
                    users.add(path)
            for path in sorted(users):
                self._scan_file(path, aliases[path])
        return self._found

    def _holders(self) -> set[str]:
        """The names that the project may give to a module of operators."""
        holders = set(_HOLDERS)
        for path in self._importers:
            with contextlib.suppress(UnreadableError):
                lines = [line for line in self._searchable(path).split("\n") if _MENTIONS_A_HOLDER.search(line)]
                holders.update(name for each in _RENAMES_A_HOLDER for name in each.findall("\n".join(lines)))
        return holders

    def _naming_bare(self, holders: set[str]) -> Iterator[str]:
        """The files that may use a module of operators as a value."""
        bare = re.compile(rf"""(?:{"|".join(holders)})["']?\)?[ \t]*(?:[,)\]}}#]|$|or\b|if\b)""", re.MULTILINE)
        for path in self._importers if self._computes else ():
            with contextlib.suppress(UnreadableError):
                text = self._searchable(path)
                if bare.search(_IMPORT.sub("", text)) or _SPELLS_A_MODULE.search(text):
                    yield path

    def _note_lookups(self, path: str, text: str) -> None:
        if "infini" in text and _LIBRARY.search(text):
            self._importers.append(path)
        if not self._computes:
            takes_one = any(cue in text and pattern.search(text) for cue, pattern in _TAKES_A_NAMESAKE)
            self._computes = takes_one or bool(_COMPUTES_A_NAME.search(text))
        for cue, owners in _LOOKS_INSIDE.items():
            for owner in owners.findall(text) if cue in text else ():
                self._looking_into[owner].add(path)

    @functools.cached_property
    def _users(self) -> dict[str, list[str]]:
        """The files that import anything, by each name in their code."""
        users = defaultdict(list)
        for path in self._paths:
            try:
                text = self._searchable(path)
            except UnreadableError:
                continue
            for word in words_in(text) if "import" in text or "%run" in text else ():
                users[word].append(path)
        return users

    def _searchable(self, path: str) -> str:
        return as_python_reads(self._read(path)[1])

    def _read(self, path: str) -> tuple[bytes, str, notebook.Notebook | None]:
        if self._languages[path] == "python":
            data = read_bytes(path, MAX_BYTES)
            return data, unix_lines(decode(data, python=True).text), None
        data = read_bytes(path, notebook.MAX_BYTES)
        try:
            book = notebook.read_notebook(data)
        except UnreadableError as error:
            if OURS.search(decode(data).text):
                raise
            self._unscanned[path] = f"cannot be read ({error})"
            return data, "", None
        return data, "\n".join(line.text for line in book.lines), book

    def _scan_file(self, path: str, aliases: set[str] | None = None) -> None:
        """Without `aliases`, this is the first look at the file, and it is parsed only if its text gives cause."""
        is_sure = True
        try:
            data, text, book = self._read(path)
            searchable = as_python_reads(text)
            is_sure = _names_ours(searchable)
            if aliases is None:
                self._note_lookups(path, searchable)
                if not (is_sure or _may_reach_ours(searchable)):
                    return
                aliases = set()
            if book is None:
                lines, findings = text.split("\n"), self._findings(path, text, aliases)
            else:
                lines, findings = self._scan_notebook(path, book, aliases)
        except UnreadableError as error:
            self._note_failure(path, str(error), is_sure and not isinstance(error, PointerError))
            return
        if is_sure or findings.sites or findings.untraced or findings.layers:
            self._found[path] = Found(lines, source_digest(data), findings)

    def _note_failure(self, path: str, why: str, is_sure: bool) -> None:
        if is_sure:
            self._unreadable[path] = why
        elif path not in self._unreadable:
            self._unscanned[path] = f"may use an operator, and cannot be read ({why})"

    def _findings(self, path: str, text: str, aliases: set[str]) -> Findings:
        try:
            scan = PythonScan(
                without_tables(text, OURS), functools.partial(self._modules.trace, path), aliases, self._held
            )
            self._exported.update(scan.exported())
        except RecursionError:
            raise UnreadableError("nested too deeply") from None
        if own := _DEFINES.search(path.replace(os.sep, "/")):  # the entry point itself, which calls the extension
            scan.findings.untraced = [each for each in scan.findings.untraced if each.text.split()[0] != own[1]]
        return scan.findings

    def _scan_notebook(self, path: str, book: notebook.Notebook, aliases: set[str]) -> tuple[list[str], Findings]:
        code: list[str] = []
        for number, lines in itertools.groupby(book.lines, key=lambda line: line.cell):
            cell = [line.text for line in lines]
            python = notebook.as_python(cell) if book.is_python else [""] * len(cell)
            if python is None:
                text = as_python_reads("\n".join(cell))
                is_sure = bool(NAMED.search(text))
                if is_sure or _may_reach_ours(text) or not aliases.isdisjoint(words_in(text)):
                    self._note_failure(path, f"syntax error in cell {number}", is_sure)
            code += python or [""] * len(cell)
        findings = self._findings(path, "\n".join(code) + "\n", aliases)
        for at, (line, kept) in enumerate(zip(book.lines, code, strict=True), 1):
            if kept.strip() in ("", "0") and (named := NAMED.search(line.text)):
                findings.untraced.append(Mention(at, f"code that is not scanned as Python names {named[0]}"))
        return notebook.place(book, findings), findings
