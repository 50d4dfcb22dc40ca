"""What the formats say alike."""

from dataclasses import dataclass
from functools import cached_property

from infinishim.audit.baseline import Comparison
from infinishim.audit.evidence import reached_by, route_name, verification
from infinishim.audit.model import Audit, Site, relative
from infinishim.audit.remedies import Remedy, rank
from infinishim.audit.text import count, percent

_USES = {
    "class": "through its class",
    "reference": "named here, and called elsewhere",
    "run-time": "seen only at run time",
}


@dataclass
class Report:
    audit: Audit
    comparison: Comparison | None = None

    @cached_property
    def remedies(self) -> list[Remedy]:
        return rank(self.audit)

    def path(self, path: str) -> str:
        return relative(path, self.audit.root)

    @property
    def headline(self) -> str:
        audit = self.audit
        files = count(len(audit.scan.paths), "file") + " scanned"
        if audit.unreadable:
            files += f", {len(audit.unreadable):,} unreadable"
        if not audit.sites:
            return f"No legacy call sites ({files})"
        parts = [f"{number:,} {status}" for status, number in audit.counts().items() if number]
        return f"{count(len(audit.sites), 'legacy call site')}: {', '.join(parts)} ({files})"

    @property
    def traffic(self) -> str:
        """How the recorded calls went; empty if there are none."""
        audit = self.audit
        if not audit.calls:
            return ""
        share = percent(1 - audit.refused_calls / audit.calls)
        verb = f"would run canonical on {audit.target}" if audit.target else "ran canonical"
        return f"{share} of {count(audit.calls, 'recorded call')} {verb}"

    @property
    def verdict(self) -> str:
        """Of the baseline; empty without one."""
        if self.comparison is None:
            return ""
        new, stale, unreadable = self.comparison
        parts = [count(len(new), "new site"), f"{sum(number for _, number in stale):,} stale"]
        parts += [count(len(unreadable), "new unreadable file")] if unreadable else []
        return f"Baseline {'failed' if self.comparison.failed else 'passed'}: {', '.join(parts)}"

    @property
    def stale(self) -> list[str]:
        return [
            f"{key.path}: {key.operator}({key.arguments})" + (f", {number} times" if number > 1 else "")
            for key, number in (self.comparison.stale if self.comparison else ())
        ]


def advice(site: Site) -> str:
    return f"use {site.entry.replacement}" if site.entry.replacement else "it has no canonical replacement"


def remarks(site: Site) -> list[str]:
    """All but the reasons that there is to say of a site."""
    lines = [_USES[site.use]] if site.use in _USES else []
    return lines + verification(site.figures) + reached_by(site.figures)


def label(site: Site) -> str:
    return site.status + ", new" * site.is_new + ", excused" * site.excused


def routes(site: Site) -> list[str]:
    return sorted({route_name(record.decision) for record in site.records})
