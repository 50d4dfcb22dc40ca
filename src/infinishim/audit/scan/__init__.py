"""Read Python and C++ sources for uses of legacy operators. Nothing that is scanned is imported or run."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from infinishim.audit.scan.cpp import CppScan, may_hold_a_site
from infinishim.audit.scan.cpp_headers import Headers
from infinishim.audit.scan.findings import Findings
from infinishim.audit.scan.other_files import named_in
from infinishim.audit.scan.python_files import PythonFiles
from infinishim.audit.scan.source import PointerError, UnreadableError, decode, read_bytes, unix_lines
from infinishim.audit.scan.walk import Walk
from infinishim.routing.ledger.records import source_digest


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
    unscanned: dict[str, str] = field(default_factory=dict)
    """Files that may hold a legacy call and were not read as code, each with a clause that says why."""


def _scan_cpp(path: str, headers: Headers) -> File | None:
    data = read_bytes(path)
    if not may_hold_a_site(data):
        return None
    text = unix_lines(decode(data).text)
    try:
        findings = CppScan(text).findings
        if (findings.untraced or findings.doubts) and (included := headers.namespaces(path)):
            findings = CppScan(text, included).findings
        return File(path, False, text.split("\n"), source_digest(data), findings)
    except RecursionError:
        raise UnreadableError("nested too deeply") from None


def scan(paths: Sequence[str | os.PathLike[str]], exclude: Sequence[str] = ()) -> Scan:
    walk = Walk(paths, exclude)
    result = Scan(walk, walk.files(), unreadable=walk.unreadable)
    files = {}
    headers = Headers(path for path, language in walk.languages.items() if language == "cpp")
    for path, language in walk.languages.items():
        try:
            if language == "cpp":
                files[path] = _scan_cpp(path, headers)
            elif language in ("python", "notebook"):
                continue
            elif path in walk.paths:
                read_bytes(path)
                raise UnreadableError("neither Python nor C++, by its name")
            elif why := named_in(path):
                result.unscanned[path] = why
        except PointerError as error:
            result.unscanned[path] = f"cannot be read ({error})"
        except UnreadableError as error:
            result.unreadable[path] = str(error)
    python = PythonFiles(walk.languages, result.unreadable, result.unscanned)
    for path, found in python.scan().items():
        files[path] = File(path, True, *found)
    result.files = {path: file for path in result.paths if (file := files.get(path))}
    return result
