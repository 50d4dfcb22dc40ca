"""Rank the changes that would unblock sites, by what each one frees."""

from collections import Counter
from typing import NamedTuple

from infinishim.audit.evidence import calls_in, reasons_of
from infinishim.audit.model import Audit, Site
from infinishim.audit.text import count, percent
from infinishim.core.reasons import Reason
from infinishim.routing.ledger.records import Record

_NO_WAY_OUT = "keep this call on legacy"


class Remedy(NamedTuple):
    """Changes to make together. What they free assumes that the remedies ranked higher are made too."""

    changes: list[str]
    reasons: list[Reason]
    sites: list[Site]
    calls: int
    share: float
    """Of all recorded calls to legacy operators."""
    builds_on_others: bool

    @property
    def title(self) -> str:
        return ", and ".join(self.changes)

    @property
    def gain(self) -> str:
        sites = f"{count(len(self.sites), 'site')} and " if self.sites else ""
        return f"frees {sites}{percent(self.share)} of calls" + (", after the above" if self.builds_on_others else "")


def _needs(record: Record) -> frozenset[str]:
    return frozenset(reason.remedy for reason in record.decision.reasons)


def _can_be_freed(record: Record) -> bool:
    needs = _needs(record)
    return bool(needs) and all(remedy and not remedy.startswith(_NO_WAY_OUT) for remedy in needs)


def _best_step(records: list[Record], made: frozenset[str]) -> frozenset[str]:
    """The further changes that free the most calls for their number."""
    waiting: Counter[frozenset[str]] = Counter()
    for record in records:
        waiting[_needs(record) - made] += record.figures.calls

    def worth(step: frozenset[str]) -> float:
        return sum(calls for needs, calls in waiting.items() if needs <= step) / len(step)

    return min(waiting, key=lambda step: (-worth(step), len(step), sorted(step)))


def rank(audit: Audit) -> list[Remedy]:
    blocked = [site for site in audit.sites if site.status == "blocked" and not site.missing]
    records = list({id(each): each for site in blocked for each in site.refused if _can_be_freed(each)}.values())
    made: frozenset[str] = frozenset()
    remedies = []
    while records:
        step = _best_step(records, made)
        made |= step
        freed = [record for record in records if _needs(record) <= made]
        records = [record for record in records if not _needs(record) <= made]
        sites = [site for site in blocked if all(_can_be_freed(r) and _needs(r) <= made for r in site.refused)]
        unblocked = set(sites)
        blocked = [site for site in blocked if site not in unblocked]
        calls = calls_in(freed)
        reasons = [reason for reason in reasons_of(freed) if reason.remedy in step]
        involved = freed + [record for site in sites for record in site.refused]
        builds_on_others = any(_needs(record) - step for record in involved)
        remedies.append(Remedy(sorted(step), reasons, sites, calls, calls / audit.judged_calls, builds_on_others))
    return remedies
