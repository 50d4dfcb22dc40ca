"""Read Python and C++ sources for uses of legacy operators. Nothing that is scanned is imported or run."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from infinishim.audit.scan.cpp import CppScan, may_hold_a_site
from infinishim.audit.scan.findings import LEGACY, Findings
from infinishim.audit.scan.python import PythonScan
from infinishim.audit.scan.source import UnreadableError, decode, read_bytes, unix_lines
from infinishim.audit.scan.walk import CPP, PYTHON, Walk
from infinishim.routing.ledger.records import source_digest


def _searches(words: Iterable[str]) -> list[tuple[bytes, re.Pattern[bytes]]]:
    """`in` is far faster than a regular expression, but finds "rope" in "property"."""
    return [(word.encode(), re.compile(rf"{word}(?<!\w{word})_?\b".encode())) for word in words]


_IN_PYTHON = _searches(["RoPE", *(entry.name for entry in LEGACY if entry.kind == "entry-point")])
_SUFFIXES = [(word, re.compile(rb"%s(?<=[a-z]%s)\b" % (word, word))) for word in (b"_infinilm", b"Infinilm")]
"""As the end of a longer name, which InfiniLM's own `_infinilm` module and `InfinilmModel` are not."""


class File(NamedTuple):
    """A source file that mentions a legacy operator."""

    path: str
    is_python: bool
    lines: list[str]
    digest: str
    findings: Findings


@dataclass
class Scan:
    """All paths are absolute."""

    walk: Walk
    paths: list[str]
    files: dict[str, File] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)


def _may_hold_a_site(data: bytes, is_python: bool) -> bool:
    """A site cannot be written without its operator's name, so most files need no parsing."""
    if not is_python:
        return may_hold_a_site(data)
    if b"\0" in data or any(word in data and ending.search(data) for word, ending in _SUFFIXES):
        return True
    return b"infinicore" in data and any(word in data and whole.search(data) for word, whole in _IN_PYTHON)


def _is_python(path: str, data: bytes) -> bool:
    name = path.lower()
    if name.endswith(CPP):
        return False
    if name.endswith(PYTHON) or re.match(rb"#!.*python", data):
        return True
    raise UnreadableError("neither Python nor C++, by its name")


def _scan_file(path: str) -> File | None:
    data = read_bytes(path)
    is_python = _is_python(path, data)
    if not _may_hold_a_site(data, is_python):
        return None
    text = unix_lines(decode(data, python=is_python).text)
    try:
        findings = (PythonScan if is_python else CppScan)(text).findings
    except RecursionError:
        raise UnreadableError("nested too deeply") from None
    return File(path, is_python, text.split("\n"), source_digest(data), findings)


def scan(paths: Sequence[str | os.PathLike[str]], exclude: Sequence[str] = ()) -> Scan:
    walk = Walk(paths, exclude)
    result = Scan(walk, walk.files(), unreadable=walk.unreadable)
    for path in result.paths:
        try:
            if file := _scan_file(path):
                result.files[path] = file
        except UnreadableError as error:
            result.unreadable[path] = str(error)
    return result
