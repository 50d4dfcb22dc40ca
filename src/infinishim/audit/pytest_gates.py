"""The pytest plugin's gates: which recorded calls fail a run."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from infinishim.audit.baseline import Baseline, compare
from infinishim.audit.evidence import explanation, is_legacy, reasons_of, was_forced
from infinishim.audit.join import join
from infinishim.audit.model import relative
from infinishim.audit.scan import Scan, scan
from infinishim.routing.ledger.records import Reading, Record

_Place = tuple[str, int, str]


def _place(record: Record) -> _Place:
    return record.path, record.line, record.call.operator


class Gates:
    """Sources are read when a site is first met, and no more."""

    def __init__(self, root: Path, start: Path, fail_on_fallback: bool, baseline: Baseline | None) -> None:
        self._root, self._start = root, start
        self._fail_on_fallback, self._baseline = fail_on_fallback, baseline
        self._excused: dict[_Place, bool] = {}
        self._met: dict[_Place, Record] = {}
        self._new: set[_Place] = set()

    def offences(self, records: Iterable[Record]) -> dict[str, list[str]]:
        """A line for each site and gate that it fails, with the lines that explain it."""
        legacy = list(filter(is_legacy, records))
        fallbacks: dict[str, list[Record]] = {}
        for record in filter(self._fell_back, legacy):
            fallbacks.setdefault(f"{self._named(record)}: ran on the legacy route", []).append(record)
        found = {line: explanation(reasons_of(group)) for line, group in sorted(fallbacks.items())}
        return found | {f"{name}: not in the baseline": [] for name in sorted(map(self._named, self._unlisted(legacy)))}

    def _named(self, record: Record) -> str:
        return f"{relative(record.path, str(self._start))}:{record.line} {record.call.operator.rpartition('.')[2]}"

    def _fell_back(self, record: Record) -> bool:
        if not self._fail_on_fallback or record.decision.route != "legacy" or was_forced(record):
            return False
        if _place(record) not in self._excused:
            sites = join(scan([record.path]), Reading([record], [])).sites if os.path.isfile(record.path) else []
            self._excused[_place(record)] = any(site.excused for site in sites if site.records)
        return not self._excused[_place(record)]

    @cached_property
    def _scan(self) -> Scan:
        return scan([self._root])

    def _unlisted(self, records: list[Record]) -> list[Record]:
        if self._baseline is not None and any(_place(record) not in self._met for record in records):
            self._met.update((_place(record), record) for record in records)
            new = compare(join(self._scan, Reading(list(self._met.values()), [])), self._baseline).new
            self._new = {_place(record) for site in new for record in site.records}
        return [record for record in records if _place(record) in self._new]
