"""What a scan of source files finds."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from infinishim.routing.catalogue import ENTRIES, Entry

LEGACY = tuple(entry for entry in ENTRIES if entry.kind != "current")

EXCUSE = re.compile(r"\binfinishim:\s*ignore\b")

Use = Literal["call", "class", "reference"]
"""The operator is called; its Python class is instantiated; or it is only named, say as an argument."""


@dataclass(eq=False)
class Finding:
    """One use of a legacy operator in a source file."""

    entry: Entry
    use: Use
    line: int
    column: int
    """In characters, from 1."""
    last_line: int
    arguments: str = ""
    """Spelled the same however the source is formatted."""
    also_at: list[range] = field(default_factory=list)
    """The lines of calls to the instance that this site makes."""
    excused: bool = False
    end_column: int = 0
    """Just past its last character, on `last_line`."""
    indirect: bool = False
    """Only the imports of another module show that it is the operator."""
    cell: int = 0
    """Of a notebook, from 1. The lines above are then those of the file, and the columns those of the cell."""
    cell_line: int = 0


class Mention(NamedTuple):
    line: int
    text: str


@dataclass
class Findings:
    """Of one file."""

    sites: list[Finding] = field(default_factory=list)
    includes: list[Mention] = field(default_factory=list)
    """Includes, imports and aliases of legacy operators."""
    untraced: list[Mention] = field(default_factory=list)
    """What may reach a legacy operator and could not be followed to one, each as a clause that says so."""
    layers: list[int] = field(default_factory=list)
    """The lines on which Python code makes, derives from or hands on InfiniCore's RoPE layer."""


class Comment(NamedTuple):
    line: int
    last_line: int
    stands_alone: bool


def excuse(sites: Iterable[Finding], comments: Iterable[Comment]) -> None:
    """Mark the sites that have one of these comments on one of their lines, or alone on the line above."""
    lines = {comment.last_line + 1 if comment.stands_alone else comment.line for comment in comments}
    for site in sites:
        site.excused = not lines.isdisjoint(range(site.line, site.last_line + 1))
