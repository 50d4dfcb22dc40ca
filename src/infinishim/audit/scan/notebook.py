"""Read a Jupyter notebook's code cells as one Python module, and tell where each of its lines came from."""

import itertools
import json
import json.decoder
import json.scanner
import re
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

from infinishim.audit.scan.findings import Findings, Mention
from infinishim.audit.scan.python import parse
from infinishim.audit.scan.source import UnreadableError, decode, read_bytes, unix_lines

MAX_BYTES = 256 << 20
"""Most of a large notebook is its outputs."""

_RUNS_ITS_BODY = re.compile(r"%%(time|timeit|capture|prun|debug|python3?)\b")
_RUNS_ITS_LINE = re.compile(r"(?:\w+\s*=\s*)?%{1,2}(?:time|timeit|memit|prun)\s+(?:-[nrpls] ?\w+\s+|-\w+\s+)*(?=\S)")
_RUNS_A_SCRIPT = re.compile(r"%run +(?:-\w +)*(?:\./)?((?:[a-zA-Z_]\w*/)*[a-zA-Z_]\w*)\.py\s*$")
_IS_MAGIC = re.compile(r"(?:[\w., ]+=\s*)?(?:%{1,2}[a-zA-Z]|!(?!=))|\?|[\w.]+\?{1,2}$|(?:pip|conda|cd|ls) [^=(]")


class Line(NamedTuple):
    cell: int
    """From 1, among cells of every type."""
    in_cell: int
    in_file: int
    text: str


class Notebook(NamedTuple):
    lines: list[Line]
    """Of all its code cells."""
    is_python: bool


class _Placed(str):
    line = 1


def _load(text: str) -> Any:
    """As `json.loads`, with strings that know their line."""
    line, counted = 1, 0

    def read_string(text: str, start: int, strict: bool) -> tuple[str, int]:
        nonlocal line, counted
        value, end = json.decoder.scanstring(text, start, strict)  # type: ignore[attr-defined]
        line, counted = line + text.count("\n", counted, start), start
        placed = _Placed(value)
        placed.line = line
        return placed, end

    decoder: Any = json.JSONDecoder()
    decoder.parse_string = read_string
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return decoder.decode(text)


def _lines_of(number: int, source: _Placed | list[_Placed]) -> Iterator[Line]:
    pieces = [source] if isinstance(source, str) else source
    starts = [piece.line for piece in pieces[:1]]
    for piece, following in zip(pieces, pieces[1:] + pieces[-1:], strict=True):
        text = unix_lines(piece)
        starts += [piece.line] * text[:-1].count("\n") + [following.line] * text.endswith("\n")
    for at, (start, text) in enumerate(zip(starts, "".join(map(unix_lines, pieces)).split("\n"), strict=False), 1):
        yield Line(number, at, start, text)


def read_notebook(data: bytes) -> Notebook:
    try:
        notebook = _load(unix_lines(decode(data).text))
        cells = [cell for sheet in notebook.get("worksheets") or [notebook] for cell in sheet["cells"]]
        lines = [
            line
            for number, cell in enumerate(cells, 1)
            if cell["cell_type"] not in ("markdown", "raw", "heading", "html")
            for line in _lines_of(number, cell["input" if "input" in cell else "source"])
        ]
        language = notebook.get("metadata", {}).get("kernelspec", {}).get("language") or "python"
        return Notebook(lines, "python" in language.lower())
    except json.JSONDecodeError as error:
        raise UnreadableError(f"not JSON on line {error.lineno}: {error.msg}") from None
    except (LookupError, TypeError, AttributeError, RecursionError):
        raise UnreadableError("not a notebook; needs cells, each with a cell_type and a source") from None


def _parses(lines: list[str]) -> bool:
    try:
        parse("\n".join(lines) + "\n")
    except (UnreadableError, RecursionError):
        return False
    return True


def _without_magics(lines: list[str]) -> Iterator[str]:
    continued = False
    for line in lines:
        code = line.lstrip()
        indent = line[: len(line) - len(code)]
        if continued:
            yield ""
        elif prefix := _RUNS_ITS_LINE.match(code):
            yield indent + "0;".ljust(prefix.end()) + code[prefix.end() :]
            continue
        elif script := _RUNS_A_SCRIPT.match(code):  # which leaves its names behind
            yield f"{indent}from {script[1].replace('/', '.')} import *"
        elif _IS_MAGIC.match(code):
            yield indent + "0"
        else:
            yield line
            continue
        continued = line.endswith("\\")


def as_python(cell: list[str]) -> list[str] | None:
    """A cell's lines with IPython's own syntax taken out, and those of other languages empty. None if it is broken."""
    if _parses(cell):
        return cell
    first = next(filter(None, map(str.strip, cell)), "")
    if first.startswith("%%") and not _RUNS_ITS_BODY.match(first):
        return [""] * len(cell)
    lines = list(_without_magics(textwrap.dedent("\n".join(cell)).split("\n")))
    return lines if _parses(lines) else None


def python_in(path: str) -> str:
    """The text of a module, or the code of a notebook's cells that parse."""
    if not path.lower().endswith(".ipynb"):
        return unix_lines(decode(read_bytes(path), python=True).text)
    lines = read_notebook(read_bytes(path, MAX_BYTES)).lines
    cells = ([line.text for line in cell] for _, cell in itertools.groupby(lines, key=lambda line: line.cell))
    return "".join(f"{line}\n" for cell in cells for line in as_python(cell) or ())


def place(book: Notebook, findings: Findings) -> list[str]:
    """Move findings from the lines of the cells' code to those of the file. Returns the code on each of those."""
    shown = [""] * max((line.in_file for line in book.lines), default=0)
    for line in reversed(book.lines):
        shown[line.in_file - 1] = line.text
    for site in findings.sites:
        first, last = book.lines[site.line - 1], book.lines[site.last_line - 1]
        site.line, site.last_line, site.cell, site.cell_line = first.in_file, last.in_file, first.cell, first.in_cell
        site.also_at = []
        shown[site.line - 1] = first.text
    findings.includes = [Mention(book.lines[at - 1].in_file, text) for at, text in findings.includes]
    findings.layers = [book.lines[at - 1].in_file for at in findings.layers]
    findings.untraced = [
        Mention(book.lines[at - 1].in_file, f"in cell {book.lines[at - 1].cell}, {text}")
        for at, text in sorted(findings.untraced)
    ]
    return shown
