"""The ledger's file format, and reading it. Needs no torch.

A file is JSON Lines: a header, then one line when a record is first seen and later lines that update its
figures. Figures are totals, so the last line about a record is right whatever came before.
"""

import json
import math
import os
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from infinishim.core.call import Call
from infinishim.core.decision import Decision
from infinishim.core.reasons import Reason

FORMAT = "infinishim-ledger"
VERSION = 1


class LedgerError(ValueError):
    """A ledger that cannot be read."""


@dataclass
class Figures:
    calls: int = 0
    verified: int = 0
    """Calls that also ran on an independent path."""
    mismatches: int = 0
    worst_error: float = 0.0
    tests: list[str] = field(default_factory=list)
    """Names of tests that made such a call."""


@dataclass
class Record:
    """The calls that one site made with one layout and that took one route."""

    path: str
    """Absolute, on the host that ran it."""
    line: int
    call: Call
    """The first such call. The others differ from it in batch, token and table sizes alone, unless `mixed`."""
    decision: Decision
    mixed: bool = False
    """The site has too many layouts to list, and this record stands for the rest."""
    figures: Figures = field(default_factory=Figures)
    root: str = ""
    """The working directory of the process."""
    source: str = ""
    """The `source_digest` of the file at `path` when the record was written; empty if it could not be read."""


class Reading(NamedTuple):
    records: list[Record]
    notices: list[str]
    """Lines and files that were skipped, and why."""


def source_digest(data: bytes) -> str:
    """Tells the audit whether a record's line number still holds. Line ends do not count."""
    return format(zlib.crc32(b"\n".join(data.splitlines())), "08x")


def digest_of_file(path: str) -> str:
    try:
        return source_digest(Path(path).read_bytes()) if os.path.isfile(path) else ""
    except OSError:
        return ""


def header_line(host: str, root: str) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "host": host, "pid": os.getpid(), "root": root}


def figures_line(number: int, figures: Figures) -> dict[str, Any]:
    return {
        "record": number,
        **{key: value for key, value in asdict(figures).items() if value or key == "calls"},
    }


def record_line(number: int, record: Record) -> dict[str, Any]:
    return {
        **figures_line(number, record.figures),
        "path": record.path,
        "line": record.line,
        "source": record.source or digest_of_file(record.path),
        "mixed": record.mixed,
        "call": record.call.to_json(),
        "decision": asdict(record.decision),
    }


def _field(line: dict[str, Any], key: str, *kinds: type) -> Any:
    value = line.get(key)
    if type(value) not in kinds:
        raise ValueError(f"{key} is {value!r}")
    return value


def _reasons(items: Iterable[Any]) -> tuple[Reason, ...]:
    return tuple(Reason(*(_field(item, key, str) for key in ("code", "message", "remedy"))) for item in items)


def _figures(line: dict[str, Any]) -> Figures:
    line = {**asdict(Figures()), **line}
    counts = [_field(line, key, int) for key in ("calls", "verified", "mismatches")]
    tests = _field(line, "tests", list)
    if not all(0 <= count < 2**63 for count in counts) or not all(isinstance(test, str) for test in tests):
        raise ValueError("a count is out of range or a test has no name")
    error = float(_field(line, "worst_error", float, int))
    return Figures(counts[0], counts[1], counts[2], math.inf if math.isnan(error) else abs(error), tests)


def _record(line: dict[str, Any], root: str) -> Record:
    decision = _field(line, "decision", dict)
    if decision.get("route") not in ("canonical", "legacy"):
        raise ValueError(f"route is {decision.get('route')!r}")
    if not 0 <= _field(line, "line", int) < 2**31:
        raise ValueError("the line number is out of range")
    return Record(
        _field(line, "path", str),
        line["line"],
        Call.from_json(line["call"]),
        Decision(
            decision["route"],
            _field(decision, "provider", str, type(None)),
            {name: _reasons(items) for name, items in _field(decision, "refusals", dict).items()},
            _reasons(_field(decision, "costs", list)),
            _field(decision, "upstream", bool),
        ),
        _field(line, "mixed", bool),
        _figures(line),
        root,
        _field(line, "source", str, type(None)) or "",
    )


_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError)


def _lines(path: Path) -> list[tuple[int, str]]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise LedgerError(f"ledger {path} cannot be read: {error.strerror}") from None
    text = data.decode(json.detect_encoding(data), errors="replace")
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip()]


def _read_file(path: Path, reading: Reading) -> None:
    # A header starts afresh, so files joined end to end read as they did apart.
    records: dict[int, Record] | None = None
    root = ""
    lines = _lines(path)
    for number, text in lines:
        try:
            line = json.loads(text)
            if line.get("format") == FORMAT:
                if line.get("version") != VERSION:
                    seen = line.get("version")
                    raise LedgerError(f"ledger {path} has version {seen!r}; this release reads {VERSION}")
                records, root = {}, _field(line, "root", str)
            elif records is None:
                raise ValueError("no header")
            elif "call" in line:
                records[_field(line, "record", int)] = record = _record(line, root)
                reading.records.append(record)
            else:
                records[_field(line, "record", int)].figures = _figures(line)
        except LedgerError:
            raise
        except _MALFORMED as error:
            if records is None:
                reading.notices.append(f"{path} does not start as an infinishim ledger; skipped")
                return
            what = "torn last line" if number == lines[-1][0] else f"malformed line ({error})"
            reading.notices.append(f"{path}:{number}: {what}; skipped")


def read_ledgers(*places: str | os.PathLike[str]) -> Reading:
    """Every record of these ledger files, and of those anywhere under these folders."""
    files: dict[Path, Path] = {}
    for place in map(Path, places):
        if not place.exists():
            raise LedgerError(f"ledger {place} does not exist; needs a folder that `infinishim run` wrote")
        for path in sorted(place.rglob("*.jsonl")) if place.is_dir() else [place]:
            files.setdefault(path.resolve(), path)
    reading = Reading([], [])
    for path in files.values():
        _read_file(path, reading)
    return Reading([record for record in reading.records if record.figures.calls], reading.notices)
