"""Plain text for terminals and logs. Paths and messages are never markup, and no word is ever split."""

import os
import shutil
import textwrap
from collections.abc import Sequence
from typing import NamedTuple, TextIO

_PIPED_WIDTH = 80
_WIDEST_SITE = 72  # a longer one pushes its own row out, and not every row
_INDENT = "    "


def printable(text: str) -> str:
    """`text` with control characters and the undecodable bytes of a file name written as escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def percent(share: float) -> str:
    """Rounded, but never to all or nothing."""
    text = f"{share:.0%}"
    return {"0%": "<1%", "100%": ">99%"}.get(text, text) if 0 < share < 1 else text


def from_here(path: str) -> str:
    """An absolute path, relative to the working directory if it lies inside."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))


class Row(NamedTuple):
    cells: Sequence[str]
    details: Sequence[str] = ()
    """Sentences to set under the row."""
    style: str = ""
    """Of the last cell, in rich's notation."""


class Printer:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._width = _PIPED_WIDTH
        self._console = None
        if file.isatty():
            from rich.console import Console

            self._console = Console(file=file, soft_wrap=True)
            self._width = shutil.get_terminal_size().columns

    def line(self, text: str = "", styled: str = "", style: str = "bold") -> None:
        """Write `text` and then `styled` on one line, however long."""
        encoding = getattr(self._file, "encoding", None) or "utf-8"
        text, styled = (
            printable(part).encode(encoding, "backslashreplace").decode(encoding) for part in (text, styled)
        )
        if self._console is None:
            self._file.write(f"{text}{styled}\n")
        else:
            from rich.text import Text

            self._console.print(Text.assemble(text, (styled, style)))

    def heading(self, text: str) -> None:
        self.line()
        self.line(styled=text)

    def paragraph(self, text: str, first: str = "", rest: str = "") -> None:
        if len(first) + len(text) <= self._width:
            self.line(first + text)
            return
        lines = textwrap.wrap(
            printable(text), self._width, initial_indent=first, subsequent_indent=rest,
            break_long_words=False, break_on_hyphens=False,
        )  # fmt: skip
        for line in lines:
            self.line(line)

    def section(self, title: str, items: Sequence[str]) -> None:
        if items:
            self.heading(title)
        for item in items:
            self.paragraph(item, "  ", _INDENT)

    def details(self, sentences: Sequence[str]) -> None:
        for sentence in sentences:
            self.paragraph(sentence, _INDENT, _INDENT + "  ")

    def table(self, last_column: str, rows: Sequence[Row]) -> None:
        """Rows of a site, an operator, a count and a verdict. A narrow terminal gets two lines for each."""
        rows = [Row(("site", "operator", "calls", last_column)), *rows]
        widths = [max(len(printable(row.cells[column])) for row in rows) for column in range(4)]
        widths[0] = min(widths[0], _WIDEST_SITE)
        stacked = self._console is not None and sum(widths) + 6 > self._width
        for (site, operator, calls, verdict), details, style in rows[stacked:]:
            if stacked:
                self.paragraph(f"{site}  {operator}", rest=_INDENT)
                self.line(f"{_INDENT}calls: {calls}  ", verdict, style)
            else:
                cells = f"{printable(site):<{widths[0]}}  {operator:<{widths[1]}}  {calls:>{widths[2]}}  "
                self.line(cells, verdict, style)
            self.details(details)
