"""A file's bytes before and after its edits, and the patch between them."""

import bisect
import codecs
import difflib
import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from infinishim.audit.codemod.outcome import Edit
from infinishim.audit.scan.source import Source, UnreadableError

_CONTEXT = 3
_LARGEST_SEARCH = 2500
"""Old lines times new ones, among which those that an edit kept are looked for."""
_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32-le", codecs.BOM_UTF32_BE: "utf-32-be", codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be",
}  # fmt: skip


class _Splice(NamedTuple):
    start: int
    end: int
    data: bytes


class _Block(NamedTuple):
    """Old lines, and the new ones that take their place."""

    first: int
    stop: int
    lines: list[bytes]


def edited(text: str, edits: Iterable[Edit]) -> str:
    return "".join(piece for piece, _ in _pieces(text, edits, dropped=False))


def _pieces(text: str, edits: Iterable[Edit], dropped: bool = True) -> Iterator[tuple[str, str]]:
    """Each stretch, and whether it is kept, dropped or new."""
    done = 0
    for edit in sorted(edits, key=lambda edit: edit[:2]):
        if edit.start < done:
            raise UnreadableError("two of its rewrites overlap")
        yield text[done : edit.start], "kept"
        if dropped:
            yield text[edit.start : edit.end], "dropped"
        yield edit.text, "new"
        done = edit.end
    yield text[done:], "kept"


class Change:
    """Every byte that no edit covers stays as it is."""

    def __init__(self, before: bytes, source: Source, edits: Iterable[Edit]) -> None:
        self.before = before
        self._splices: list[_Splice] = []
        mark = next((mark for mark in _BY_MARK if before.startswith(mark)), b"")
        encoding, at, first = _BY_MARK.get(mark, source.encoding), len(mark), 0
        for text, fate in _pieces(source.text, edits):
            try:
                data = text.encode(encoding)
            except UnicodeError:
                raise UnreadableError(f"its rewrite cannot be written as {encoding}") from None
            if fate == "new":
                self._splices.append(_Splice(first, at, data))
            elif before.startswith(data, at):
                first, at = at, at + len(data)
            else:
                raise UnreadableError(f"its bytes would not survive being written back as {encoding}")
        self.after = self._spliced(0, len(before), self._splices)

    def diff(self, name: str) -> bytes:
        """Unified, as `git apply` and `patch -p1` take it. Made from the edits, as a search would take n² steps."""
        old = _lines(self.before)
        hunks: list[list[_Block]] = []
        for block in self._blocks(old):
            if not hunks or block.first - hunks[-1][-1].stop > 2 * _CONTEXT:
                hunks.append([])
            hunks[-1].append(block)
        patch, shift = [b"--- %s\n+++ %s\n" % (_quoted(f"a/{name}"), _quoted(f"b/{name}"))], 0
        for blocks in hunks:
            first = at = max(blocks[0].first - _CONTEXT, 0)
            stop, body, growth = min(blocks[-1].stop + _CONTEXT, len(old)), [], 0
            for block in blocks:
                body += _marked(b" ", old[at : block.first]) + _marked(b"-", old[block.first : block.stop])
                body += _marked(b"+", block.lines)
                at, growth = block.stop, growth + len(block.lines) - (block.stop - block.first)
            header = b"@@ -%d,%d +%d,%d @@\n" % (first + 1, stop - first, first + 1 + shift, stop - first + growth)
            patch += [header, *body, *_marked(b" ", old[at:stop])]
            shift += growth
        return b"".join(patch)

    def _spliced(self, start: int, end: int, splices: list[_Splice]) -> bytes:
        pieces = []
        for splice in splices:
            pieces += [self.before[start : splice.start], splice.data]
            start = splice.end
        return b"".join([*pieces, self.before[start:end]])

    def _blocks(self, old: list[bytes]) -> Iterator[_Block]:
        starts = [0, *itertools.accumulate(map(len, old))]
        groups: list[tuple[int, int, list[_Splice]]] = []
        for splice in self._splices:
            first, last = (min(bisect.bisect(starts, offset), len(old)) - 1 for offset in splice[:2])
            splices: list[_Splice] = []
            if groups and first <= groups[-1][1]:
                first, _, splices = groups.pop()
            splices.append(splice)
            groups.append((first, last + 1, splices))
        for first, stop, splices in groups:
            new = _lines(self._spliced(starts[first], starts[stop], splices))
            while new and first < stop and new[-1] == old[stop - 1]:
                new.pop()
                stop -= 1
            same = len(list(itertools.takewhile(bool, map(bytes.__eq__, new, old[first:stop]))))
            first, new = first + same, new[same:]
            if len(new) * (stop - first) > _LARGEST_SEARCH:
                yield _Block(first, stop, new)
                continue
            for fate, a, b, c, d in difflib.SequenceMatcher(None, old[first:stop], new).get_opcodes():
                if fate != "equal":
                    yield _Block(first + a, first + b, new[c:d])


class NewFile:
    """One that must not exist yet."""

    before = None

    def __init__(self, text: str) -> None:
        self.after = text.encode()

    def diff(self, name: str) -> bytes:
        lines = _lines(self.after)
        header = b"--- /dev/null\n+++ %s\n@@ -0,0 +1,%d @@\n" % (_quoted(f"b/{name}"), len(lines))
        return b"".join([header, *_marked(b"+", lines)])


def _lines(data: bytes) -> list[bytes]:
    """As git splits them, whatever the encoding."""
    return io.BytesIO(data).readlines()


def _marked(sign: bytes, lines: list[bytes]) -> list[bytes]:
    return [sign + line + (b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n") for line in lines]


def _quoted(name: str) -> bytes:
    data = os.fsencode(name)
    if name.isprintable() and not re.search(r'["\\]', name):
        return data + b"\t" * (" " in name)
    return b'"%s"' % re.sub(rb'[^ -~]|["\\]', lambda match: b"\\%03o" % match[0][0], data)
