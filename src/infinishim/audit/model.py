"""An audit's result, which every report shows."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from infinishim.audit.evidence import reasons_of, total, was_forced
from infinishim.audit.scan import File, Scan
from infinishim.audit.scan.findings import Finding
from infinishim.audit.scan.walk import work_tree
from infinishim.core.reasons import Reason
from infinishim.routing.catalogue import Entry
from infinishim.routing.ledger.records import Figures, Record

Status = Literal["blocked", "no-replacement", "unseen", "ready"]
STATUSES: tuple[Status, ...] = ("ready", "blocked", "unseen", "no-replacement")

_NO_REPLACEMENT = Reason("no-replacement", "the operator has no canonical replacement", "keep this call on legacy")


@dataclass(eq=False)
class Site:
    """A use of a legacy operator, found in the source, recorded at run time, or both."""

    path: str
    """Absolute if it was scanned, else as the ledger has it."""
    line: int
    entry: Entry
    finding: Finding | None = None
    file: File | None = None
    records: list[Record] = field(default_factory=list)
    """With the target's decisions, if there is a target."""
    is_new: bool = False
    """Not in the baseline."""

    @cached_property
    def refused(self) -> list[Record]:
        """The records that block the site. A run with no providers says nothing, if there was another."""
        telling = [record for record in self.records if not was_forced(record)] or self.records
        return [record for record in telling if record.decision.route == "legacy"]

    @property
    def status(self) -> Status:
        if self.entry.replacement is None:
            return "no-replacement"
        return "blocked" if self.refused else "ready" if self.records else "unseen"

    @property
    def reasons(self) -> list[Reason]:
        return reasons_of(self.refused) if self.entry.replacement else [_NO_REPLACEMENT]

    @cached_property
    def figures(self) -> Figures:
        return total(self.records)

    @property
    def use(self) -> str:
        return self.finding.use if self.finding else "run-time"

    @property
    def excused(self) -> bool:
        return self.finding is not None and self.finding.excused

    @property
    def snippet(self) -> list[tuple[int, str]]:
        """Its numbered source lines, with two more on each side."""
        if self.file is None:
            return []
        last = min(self.finding.last_line if self.finding else self.line, self.line + 15) + 2
        first = max(self.line - 2, 1)
        return [(number, line[:240]) for number, line in enumerate(self.file.lines[first - 1 : last], first)]


def relative(path: str, folder: str) -> str:
    """With forward slashes. A path outside `folder` stays whole."""
    return "." if path == folder else path.removeprefix(os.path.join(folder, "")).replace(os.sep, "/")


def shown(path: str, root: str) -> str:
    """From the working directory if `root` lies in it, so that an editor can open it."""
    return relative(path, os.getcwd() if Path(root).is_relative_to(os.getcwd()) else root)


@dataclass
class Audit:
    scan: Scan
    sites: list[Site]
    notices: list[str]
    has_ledger: bool
    target: str | None = None

    @property
    def root(self) -> str:
        return self.scan.walk.root

    @cached_property
    def anchor(self) -> str:
        """What paths that outlive the command are relative to, so that it matters not which folder was scanned."""
        return work_tree(self.root) or self.root

    @property
    def calls(self) -> int:
        return sum(site.figures.calls for site in self.sites)

    @property
    def refused_calls(self) -> int:
        return sum(record.figures.calls for site in self.sites for record in site.refused)

    @property
    def unreadable(self) -> list[tuple[str, str]]:
        return sorted(self.scan.unreadable.items())

    def counts(self) -> dict[Status, int]:
        statuses = [site.status for site in self.sites]
        return {status: statuses.count(status) for status in STATUSES}
