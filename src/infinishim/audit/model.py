"""An audit's result, which every report shows."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from infinishim.audit.evidence import calls_in, reasons_of, total, was_forced
from infinishim.audit.scan import File, Scan
from infinishim.audit.scan.cpp import CppFinding
from infinishim.audit.scan.findings import Finding
from infinishim.audit.scan.walk import work_tree
from infinishim.core.reasons import Reason
from infinishim.routing.catalogue import Entry, missing_on
from infinishim.routing.ledger.records import Figures, Record

Status = Literal["blocked", "no-replacement", "unseen", "ready"]
STATUSES: tuple[Status, ...] = ("ready", "blocked", "unseen", "no-replacement")

Backing = Literal["deprecated", "moved", "current", "unknown"]
"""What stands behind an entry point: a deprecated call in the scanned trees; an adapter that holds none any more;
FlashAttention, as it always did; or code that was not scanned."""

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
    borrowed: list[Record] = field(default_factory=list)
    """Calls of its callers, or of the function around it. They judge a site that has no records of its own."""
    is_new: bool = False
    """Not in the baseline."""
    excused: bool = False
    backing: Backing | None = None
    """Of an entry point."""
    platform: str | None = None
    symbol: str = ""
    """The C++ function, if the site is known only by that."""

    @property
    def is_settled(self) -> bool:
        """An entry point with no deprecated call behind it."""
        return self.backing in ("moved", "current")

    @property
    def todo(self) -> bool:
        """Whether someone must still change it. Callers of a scanned deprecated call move when that call does."""
        return not self.excused and self.backing in (None, "unknown")

    @property
    def guarded(self) -> bool:
        return isinstance(self.finding, CppFinding) and self.finding.guarded

    @property
    def missing(self) -> Reason | None:
        """Why it cannot move on the platform that was asked about, whatever its tensors."""
        if self.platform is None or self.entry.successor is None or self.is_settled:
            return None
        return missing_on(self.entry.successor, self.platform)

    @property
    def evidence(self) -> list[Record]:
        return self.records or self.borrowed

    @cached_property
    def judged(self) -> list[Record]:
        """A call from C++ is not routed, so only a target gives it a verdict."""
        return [record for record in self.evidence if not record.native]

    @cached_property
    def refused(self) -> list[Record]:
        """The records that block the site. A run with no providers says nothing, if there was another."""
        telling = [record for record in self.judged if not was_forced(record)] or self.judged
        return [record for record in telling if record.decision.route == "legacy"]

    @property
    def status(self) -> Status:
        if self.entry.replacement is None:
            return "no-replacement"
        return "blocked" if self.refused or self.missing else "ready" if self.judged else "unseen"

    @property
    def reasons(self) -> list[Reason]:
        records = self.refused if self.judged else self.evidence
        reasons = reasons_of(records) if self.entry.replacement else [_NO_REPLACEMENT]
        return [self.missing, *reasons] if self.missing else reasons

    @cached_property
    def figures(self) -> Figures:
        return total(self.records)

    @property
    def calls_shown(self) -> str:
        return "at least " * self.figures.at_least + f"{self.figures.calls:,}"

    @property
    def use(self) -> str:
        return self.finding.use if self.finding else "run-time"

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
    platform: str | None = None
    doubts: int = 0
    """How many of the notices name a place that may hide a site."""
    backings: dict[Entry, Backing] = field(default_factory=dict)

    @property
    def root(self) -> str:
        return self.scan.walk.root

    @cached_property
    def anchor(self) -> str:
        """What paths that outlive the command are relative to, so that it matters not which folder was scanned."""
        return work_tree(self.root) or self.root

    @property
    def calls(self) -> int:
        return calls_in(record for site in self.sites for record in site.evidence)

    @property
    def judged_calls(self) -> int:
        return calls_in(record for site in self.sites for record in site.judged)

    @property
    def refused_calls(self) -> int:
        refused = (site.judged if site.missing and self.target else site.refused for site in self.sites)
        return calls_in(record for records in refused for record in records)

    @property
    def unreadable(self) -> list[tuple[str, str]]:
        return sorted(self.scan.unreadable.items())

    def only(self, kind: str | None) -> "Audit":
        """With the sites of one kind, or with all."""
        return replace(self, sites=[site for site in self.sites if kind in (None, site.entry.kind)])

    def counts(self) -> dict[Status, int]:
        statuses = [site.status for site in self.sites]
        return {status: statuses.count(status) for status in STATUSES}
