"""Make a file's includes and aliases follow its rewritten calls."""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from infinishim.audit.codemod.cpp.source import CppSource, Directive
from infinishim.audit.codemod.outcome import Edit
from infinishim.routing.catalogue import Entry

_NAME = re.compile(r'[ \t]*(?P<whole>["<](?P<path>[^">\r\n]*?(?P<file>[^/">\r\n]+))[">])')
_UMBRELLA = "infini/ops.h"


class Include(NamedTuple):
    directive: Directive
    name: re.Match[str]


class Includes:
    def __init__(self, source: CppSource) -> None:
        self._source = source
        self._all = [
            Include(directive, name)
            for directive in source.directives
            if source.tokens[directive.first] == "#include"
            and (name := _NAME.match(source.text, source.offsets[directive.first + 1]))
        ]
        self._uses: dict[Entry, list[int]] = defaultdict(list)
        self._needs: dict[str, list[int]] = defaultdict(list)
        self._moved: set[int] = set()
        self._aliases: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._all)

    def in_braces(self) -> set[str]:
        """The names of the files that this one includes inside a function, a class or a namespace."""
        return {each.name["file"] for each in self._all if each.directive.is_nested}

    def has_operator(self, name: str, at: int) -> bool:
        return self._sees(f"{name}.h", [at]) or self._sees(_UMBRELLA, [at])

    def follow(self, entry: Entry, callee: range, headers: Iterable[str], keeps_legacy: bool) -> None:
        """Note a rewritten call. `headers` are spelled with their quotes or brackets."""
        words = self._source.tokens[callee.start : callee.stop]
        self._uses[entry].append(callee.start)
        for header in headers:
            self._needs[header].append(callee.start)
        if not keeps_legacy:
            self._moved.update(callee)
            if entry.class_name not in words:
                self._aliases.add(words[-3])

    def edits(self, lent: set[Entry], shared: set[Entry]) -> list[Edit]:
        """Through this file, others may get the headers of the operators `lent`, and the names of those `shared`."""
        edits: list[Edit] = []
        added: dict[str, list[int]] = defaultdict(list)
        provided: dict[str, list[Include]] = defaultdict(list)  # two legacy headers can have one successor
        dead = list(self._dead_aliases({entry.class_name for entry in shared}))
        edits += map(self._removal, dead)
        self._moved.update(at for span in dead for at in span)
        remaining = {word for at, word in enumerate(self._source.tokens) if at not in self._moved}
        for entry, uses in self._uses.items():
            file = f"{entry.successor}.h"
            old = [each for each in self._all if each.name["file"] == f"{entry.name}.h"]
            is_there = self._sees(file, uses) or any(_reaches(each, uses) for each in provided[file])
            provided[file] += [] if is_there else old
            is_needed = entry.class_name in remaining or entry in lent
            for each in old:
                whole = each.name["whole"].replace(each.name["file"], file)
                if is_there:
                    edits += [] if is_needed else [self._removal(range(each.directive.first, each.directive.last))]
                elif is_needed:
                    edits.append(self._line(each.directive, whole, before=whole < each.name["whole"]))
                else:
                    edits.append(Edit(*each.name.span("file"), file))
            if not (old or is_there or self._sees(_UMBRELLA, uses)):
                added[f'"base/{file}"'] = sorted(added[f'"base/{file}"'] + uses)
        for header, uses in self._needs.items():
            if not self._sees(header[1:-1], uses):
                added[header] = uses
        return edits + self._additions(added)

    def _visible(self, uses: list[int]) -> list[Include]:
        return [each for each in self._all if _reaches(each, uses)]

    def _sees(self, path: str, uses: list[int]) -> bool:
        return any(f"/{each.name['path']}".endswith(f"/{path}") for each in self._visible(uses))

    def _additions(self, added: dict[str, list[int]]) -> list[Edit]:
        """Each among its own kind, in sorted place; or else in a paragraph after the last include."""
        edits: list[Edit] = []
        paragraphs: dict[int, list[str]] = defaultdict(list)
        for header, uses in sorted(added.items()):
            visible = [each for each in self._visible(uses) if not each.directive.is_nested]
            visible = [each for each in visible if each.directive.branch is visible[-1].directive.branch]
            kin = [each for each in visible if _kind(each.name["whole"]) == _kind(header)]
            later = next((each for each in kin if each.name["whole"] > header), None)
            if kin:
                is_before = later is not None and header[0] == "<"
                edits.append(self._line((later if later and is_before else kin[-1]).directive, header, is_before))
            else:
                paragraphs[self._after(visible[-1].directive) if visible else self._top(uses)].append(header)
        for offset, headers in paragraphs.items():
            newline = self._source.newline(max(offset - 1, 0))
            lines = "".join(f"#include {header}{newline}" for header in headers)
            is_first = not self._source.offsets or offset <= self._source.offsets[0]
            edits.append(Edit(offset, offset, lines + newline if is_first else newline + lines))
        return edits

    def _top(self, uses: list[int]) -> int:
        """After the directives that open the file, such as its include guard; or else before its first code."""
        offset, following = 0, 0
        for directive in self._source.directives:
            if directive.first != following:
                break
            following = directive.last + 1
            if directive.branch.holds(uses[-1]):
                offset = self._after(directive)
        return offset

    def _after(self, directive: Directive) -> int:
        return self._source.offsets[directive.last] + 1

    def _line(self, beside: Directive, header: str, before: bool) -> Edit:
        source, start = self._source, self._source.offsets[beside.first]
        offset = source.line_at(start).start if before else self._after(beside)
        return Edit(offset, offset, f"{source.indent(start)}#include {header}{source.newline(start)}")

    def _dead_aliases(self, kept: set[str]) -> Iterator[range]:
        """The declarations, with their semicolons, of aliases that only rewritten calls used."""
        source = self._source
        names = {*self._aliases, *(entry.class_name for entry in self._uses)} - kept
        declared: dict[str, list[range]] = defaultdict(list)
        for at, word in enumerate(source.tokens):
            if word in ("using", "typedef") and ";" in (words := source.tokens[at : at + 24]):
                words = words[: words.index(";")]
                alias = words[1] if words[2:3] == ["="] else words[-1]
                if alias in names and not source.directive_at(at) and source.token(at - 1) != ">":
                    declared[alias].append(range(at, at + len(words) + 1))
        spans = sorted((span for spans in declared.values() for span in spans), key=lambda span: span.start)
        starts = [span.start for span in spans]
        used = {
            word
            for at, word in enumerate(source.tokens)
            if word in declared and at not in self._moved and at not in spans[bisect.bisect(starts, at) - 1]
        }
        return (span for alias in declared.keys() - used for span in declared[alias])

    def _removal(self, span: range) -> Edit:
        """Of the whole line, if nothing else is on it."""
        source = self._source
        start, end = source.offsets[span[0]], source.end(span[-1])
        first, last = source.line_at(start).start, source.line_at(end - 1).stop
        is_alone = (
            start - first < 200 and last - end < 200 and not (source.text[first:start] + source.text[end:last]).strip()
        )
        return Edit(first, last, "") if is_alone else Edit(start, end, "")


def _reaches(include: Include, uses: list[int]) -> bool:
    """Whether every build that has these tokens, which ascend, has read it by then."""
    return include.directive.last < uses[0] and include.directive.branch.holds(uses[-1])


def _kind(header: str) -> str:
    return "standard" if header[0] == "<" and "." not in header else "other"
