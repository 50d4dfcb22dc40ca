"""Find the lines of build files that name a deprecated operator, such as an `INFINI_OPS_OPS` list."""

import os
import re
from typing import NamedTuple

from infinishim.audit.scan import Scan
from infinishim.audit.scan.findings import EXCUSE, LEGACY
from infinishim.audit.scan.source import UnreadableError, decode, read_bytes, unix_lines
from infinishim.routing.catalogue import Entry

_OPERATORS = {entry.name: entry for entry in LEGACY if entry.kind == "deprecated"}
_NAME = re.compile(rf"(?<![a-zA-Z0-9_])({'|'.join(_OPERATORS)})(?![a-zA-Z0-9])")
_COMMENT = re.compile(r"\s*(#|--\s|--$|//)")


class Listing(NamedTuple):
    path: str
    line: int
    entry: Entry
    text: str


def _listings(path: str) -> list[Listing]:
    data = read_bytes(path)
    if b"_infinilm" not in data.replace(b"\0", b""):
        return []
    return [
        Listing(path, number, _OPERATORS[name], line.strip()[:240])
        for number, line in enumerate(unix_lines(decode(data).text).split("\n"), 1)
        if not _COMMENT.match(line) and not EXCUSE.search(line)
        for name in dict.fromkeys(_NAME.findall(line))
    ]


def build_lists(scan: Scan, notices: list[str] | None = None) -> list[Listing]:
    """A build file that cannot be read is named in `notices`."""
    found = []
    for path in sorted(scan.walk.build_files):
        try:
            found += _listings(path)
        except UnreadableError as error:
            if notices is not None:
                notices.append(f"{os.path.relpath(path, scan.walk.root)} was not searched for build lists: {error}")
    return found
