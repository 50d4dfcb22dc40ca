"""The ledger's file format, and reading it. Needs no torch.

A file is JSON Lines: a header, then one line when a record is first seen and later lines that update its
figures. Figures are totals, so the last line about a record is right whatever came before.
"""

import json
import math
import os
import re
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

EDITED = "edited"
"""In place of a digest: the file no longer held the code that ran."""
NATIVE = Reason(
    "native",
    "the call was made from C++, which is recorded and not routed; needs a target to judge it",
    "audit with --target infiniops",
)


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
    at_least: bool = False
    """The process was killed, or still runs, so it may have made up to twice as many calls."""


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
    """The `source_digest` of the code at `path` that ran, or `EDITED`; empty if it could not be read."""
    symbol: str = ""
    """The C++ function that made the call. Without debug information `path` is its binary, and `line` is 0."""
    nested: bool = False
    """InfiniCore made this call on behalf of an entry point, whose own record counts it too."""

    @property
    def native(self) -> bool:
        """Whether the call was made from C++. Only as recorded: a target's decision no longer says so."""
        return any(reason.code == NATIVE.code for reason in self.decision.reasons)


class Reading(NamedTuple):
    records: list[Record]
    notices: list[str]
    """Lines and files that were skipped, and what a recording could not see."""


def source_digest(data: bytes) -> str:
    """Tells the audit whether a record's line number still holds. Line ends do not count."""
    return format(zlib.crc32(b"\n".join(data.splitlines())), "08x")


def digest_of_file(path: str) -> str:
    try:
        return source_digest(Path(path).read_bytes()) if os.path.isfile(path) else ""
    except OSError:
        return ""


def _given(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value}


def header_line(host: str, root: str, notices: Iterable[str] = ()) -> dict[str, Any]:
    header = {"format": FORMAT, "version": VERSION, "host": host, "pid": os.getpid(), "root": root}
    return header | _given(notices=list(notices))


def figures_line(number: int, figures: Figures) -> dict[str, Any]:
    return {"record": number, "calls": figures.calls, **_given(**asdict(figures))}


def record_line(number: int, record: Record) -> dict[str, Any]:
    return {
        **figures_line(number, record.figures),
        "path": record.path,
        "line": record.line,
        "source": record.source or ("" if record.native else digest_of_file(record.path)),
        "mixed": record.mixed,
        **_given(symbol=record.symbol, nested=record.nested),
        "call": record.call.to_json(),
        "decision": asdict(record.decision),
    }


def encoded(lines: Iterable[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines).encode()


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
    error = math.inf if math.isnan(error) else abs(error)
    return Figures(counts[0], counts[1], counts[2], error, tests, _field(line, "at_least", bool))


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
        _field(line, "symbol", str, type(None)) or "",
        _field(line, "nested", bool, type(None)) or False,
    )


_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError)


def _text(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), errors="replace")


def is_ledger(path: str | os.PathLike[str]) -> bool:
    """Whether a file begins as a ledger does, of whatever version."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return re.match(rf'\s*{{\s*"format"\s*:\s*"{FORMAT}"', _text(file.read(256))) is not None


def read_data(data: bytes, path: object, reading: Reading) -> None:
    """Add to `reading` what the bytes of the file at `path` hold."""
    # A header starts afresh, so files joined end to end read as they did apart.
    records: dict[int, Record] | None = None
    root = ""
    texts = _text(data).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    lines = [(number, text) for number, text in enumerate(texts, 1) if text.strip()]
    for number, text in lines:
        try:
            line = json.loads(text)
            if line.get("format") == FORMAT:
                if line.get("version") != VERSION:
                    seen = line.get("version")
                    raise LedgerError(f"ledger {path} has version {seen!r}; this release reads {VERSION}")
                records, root = {}, _field(line, "root", str)
                reading.notices.extend(map(str, _field(line, "notices", list, type(None)) or ()))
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
        try:
            read_data(path.read_bytes(), path, reading)
        except OSError as error:
            raise LedgerError(f"ledger {path} cannot be read: {error.strerror}") from None
    return Reading([record for record in reading.records if record.figures.calls], reading.notices)
