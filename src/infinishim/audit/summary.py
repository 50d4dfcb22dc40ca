"""The table that ends `infinishim run` and `pytest --infinishim`."""

from collections import defaultdict
from typing import TextIO

from infinishim.audit.evidence import explanation, is_legacy, reached_by, reasons_of, route_name, total, verification
from infinishim.audit.text import Printer, Row, count, from_here
from infinishim.routing.ledger.records import Record


def _rows(records: list[Record]) -> list[Row]:
    groups = defaultdict(list)
    for record in records:
        name = record.call.operator.rpartition(".")[2]
        groups[from_here(record.path), record.line, name, route_name(record.decision)].append(record)
    rows = []
    for (path, line, name, route), group in sorted(groups.items()):
        figures = total(group)
        details = explanation(reasons_of(group)) + verification(figures) + reached_by(figures)
        style = "red" if figures.mismatches else "yellow" if route.startswith("legacy") else "green"
        rows.append(Row((f"{path}:{line}", name, f"{figures.calls:,}", route), details, style))
    return rows


def print_summary(records: list[Record], file: TextIO) -> None:
    """One row for each legacy call site and route, and for any other site that was verified."""
    out = Printer(file)
    legacy = list(filter(is_legacy, records))
    if legacy:
        sites = len({(record.path, record.line, record.call.operator) for record in legacy})
        calls = total(legacy).calls
        fell_back = total([record for record in legacy if record.decision.route == "legacy"]).calls
        out.line(
            styled=f"infinishim: {count(calls, 'call')} from {count(sites, 'legacy call site')}: "
            f"{calls - fell_back:,} ran canonical, {fell_back:,} legacy"
        )
    else:
        out.line(styled="infinishim: no legacy operator was called")
    verified = {(record.path, record.line) for record in records if record.figures.verified}
    others = [each for each in records if not is_legacy(each) and (each.path, each.line) in verified]
    if legacy or others:
        out.table("route", _rows(legacy + others))
