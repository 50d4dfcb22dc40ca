"""What a group of ledger records adds up to."""

from collections.abc import Iterable, Sequence

from infinishim.audit.text import count
from infinishim.core.decision import Decision
from infinishim.core.reasons import Reason
from infinishim.routing.catalogue import CATALOGUE
from infinishim.routing.ledger.records import Figures, Record


def is_legacy(record: Record) -> bool:
    entry = CATALOGUE.get(record.call.operator)
    return entry is not None and entry.kind != "current"


def total(records: Sequence[Record]) -> Figures:
    figures = [record.figures for record in records]
    return Figures(
        sum(each.calls for each in figures),
        sum(each.verified for each in figures),
        sum(each.mismatches for each in figures),
        max((each.worst_error for each in figures), default=0.0),
        sorted({test for each in figures for test in each.tests}),
        any(each.at_least for each in figures),
    )


def calls_in(records: Iterable[Record]) -> int:
    """Each call once, though several sites rest on its record, or InfiniCore passed it on."""
    distinct = {id(record): record for record in records}.values()
    outer = [record for record in distinct if not record.nested]
    return sum(record.figures.calls for record in outer or distinct)


def reasons_of(records: Iterable[Record]) -> list[Reason]:
    return list(dict.fromkeys(reason for record in records for reason in record.decision.reasons))


def was_forced(record: Record) -> bool:
    """Whether the call ran on legacy only because its policy named no provider."""
    return any(reason.code == "policy" for reason in record.decision.reasons)


def route_name(decision: Decision) -> str:
    place = "upstream" if decision.upstream else decision.provider
    return f"{decision.route} ({place})" if place else decision.route


def explanation(reasons: Sequence[Reason]) -> list[str]:
    """Each objection, and then each remedy once."""
    remedies = dict.fromkeys(reason.remedy for reason in reasons if reason.remedy)
    return [*dict.fromkeys(map(str, reasons)), *(f"remedy: {remedy}" for remedy in remedies)]


def verification(figures: Figures) -> list[str]:
    """What shadow verification found, if it ran."""
    if not figures.verified:
        return []
    mismatches = f"{figures.mismatches:,} mismatch" + ("" if figures.mismatches == 1 else "es")
    return [f"verified {count(figures.verified, 'call')}: worst error {figures.worst_error:.2g}, {mismatches}"]


def reached_by(figures: Figures, most: int = 3) -> list[str]:
    more = [f"and {len(figures.tests) - most:,} more"] if len(figures.tests) > most else []
    return [f"test: {test}" for test in figures.tests[:most]] + more
