"""Count the calls in what upstream prints under `INFINI_OPS_TRACE_CALLS=1`. Such a log names no site or layout."""

import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from infinishim.audit.text import count
from infinishim.routing.catalogue import ENTRIES, OPS

_MARK = "[INFINI_OPS_TRACE_CALLS]"
_CALL = re.compile(
    re.escape(_MARK) + r' *\{ *"operator_name": *"([^"]+)", *"device_type": *"([^"]*)", *"implementation": *(\d{1,20})'
    r" *\}"
)
_SUFFIXES = {"", ".log", ".txt", ".out", ".err", ".stderr", ".trace"}
"""Of the files to look into, in a folder. A number may follow, as rotated logs have."""
_NAMES = {entry.class_name: entry.name for entry in ENTRIES if entry.module == OPS}


class Traced(NamedTuple):
    operator: str
    platform: str
    implementation: int

    @property
    def is_deprecated(self) -> bool:
        return self.operator.endswith("_infinilm")


@dataclass
class Traces:
    calls: Counter[Traced] = field(default_factory=Counter)
    files: set[str] = field(default_factory=set)
    """The real paths of the logs."""
    notices: list[str] = field(default_factory=list)

    def deprecated(self) -> Counter[str]:
        calls: Counter[str] = Counter()
        for traced, number in self.calls.items():
            if traced.is_deprecated:
                calls[traced.operator] += number
        return calls

    def ranked(self) -> list[tuple[Traced, int]]:
        return sorted(self.calls.items(), key=lambda item: (not item[0].is_deprecated, -item[1], item[0]))


def _snake_case(name: str) -> str:
    return _NAMES.get(name) or re.sub(r"(?<=[a-zA-Z0-9])(?=[A-Z])", "_", name).lower()


def _read(path: Path, traces: Traces) -> None:
    calls: Counter[tuple[str, str, str]] = Counter()
    marks = 0
    try:
        with open(path, "rb") as file:
            for line in io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors="replace"):
                if _MARK in line:  # other output may stand before or after it, and a log driver may quote it
                    marks += line.count(_MARK)
                    calls.update(_CALL.findall(line.replace('\\"', '"')))
    except OSError as error:
        raise ValueError(f"log {path} cannot be read: {error.strerror}") from None
    if marks:
        traces.files.add(os.path.realpath(path))
    if marks > calls.total():
        traces.notices.append(f"{path}: {count(marks - calls.total(), 'trace line')} torn or malformed; skipped")
    for (name, platform, implementation), number in calls.items():
        traces.calls[Traced(_snake_case(name), platform, int(implementation))] += number


def _may_be_a_log(path: Path) -> bool:
    return Path(re.sub(r"(\.\d+)+$", "", path.name.lower())).suffix in _SUFFIXES and path.is_file()


def read_traces(places: Iterable[Path]) -> Traces:
    """Of those of these files, and of the files under these folders, that hold trace lines."""
    files: dict[str, Path] = {}
    for place in filter(Path.exists, places):
        for path in filter(_may_be_a_log, sorted(place.rglob("*"))) if place.is_dir() else [place]:
            files.setdefault(os.path.realpath(path), path)
    traces = Traces()
    for path in files.values():
        _read(path, traces)
    return traces
