"""The table that ends `infinishim run` and `pytest --infinishim`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TextIO

from infinishim.audit.evidence import explanation, is_legacy, reached_by, reasons_of, route_name, total, verification
from infinishim.audit.text import Printer, Row, count, from_here
from infinishim.routing.ledger.records import Figures, Record

_CPP = "C++"


def _calls(figures: Figures) -> str:
    return f"at least {figures.calls:,}" if figures.at_least else f"{figures.calls:,}"


def _site(record: Record) -> tuple[str, int, str]:
    """A C++ call with no source line is known by its function."""
    return from_here(record.path), record.line, "" if record.line else record.symbol


def _rows(records: list[Record]) -> list[Row]:
    groups = defaultdict(list)
    for record in records:
        name = record.call.operator.rpartition(".")[2]
        groups[_site(record), name, _CPP if record.native else route_name(record.decision)].append(record)
    rows = []
    for ((path, line, symbol), name, route), group in sorted(groups.items()):
        figures = total(group)
        details = [] if route == _CPP else explanation(reasons_of(group)) + verification(figures) + reached_by(figures)
        style = "red" if figures.mismatches else "green" if route.startswith("canonical") else "yellow"
        cells = (path if symbol else f"{path}:{line}", name, _calls(figures), route)
        rows.append(Row(cells, [f"in {symbol}"] if symbol else details, style))
    return rows


def _headline(legacy: list[Record]) -> str:
    sites = len({(_site(record), record.call.operator) for record in legacy})
    outermost = [record for record in legacy if not record.nested] or legacy
    whole, native = total(outermost), total([record for record in outermost if record.native]).calls
    canonical = total([record for record in outermost if record.decision.route == "canonical"]).calls
    shares = [f"{canonical:,} ran canonical, {whole.calls - native - canonical:,} legacy"] * (whole.calls > native)
    shares += [f"{native:,} made from C++"] * (native > 0)
    calls = "at least " * whole.at_least + count(whole.calls, "call")
    return f"{calls} from {count(sites, 'legacy call site')}: {', '.join(shares)}"


def print_summary(records: list[Record], file: TextIO, blind_spots: Sequence[str] = ()) -> None:
    """One row for each legacy call site and route, and for any other site that was verified."""
    out = Printer(file)
    legacy = list(filter(is_legacy, records))
    nothing = "no call was recorded, but some may have gone unseen" if blind_spots else "no legacy operator was called"
    out.line(styled=f"infinishim: {_headline(legacy) if legacy else nothing}")
    verified = {(record.path, record.line) for record in records if record.figures.verified}
    others = [each for each in records if not is_legacy(each) and (each.path, each.line) in verified]
    if legacy or others:
        out.table("route", _rows(legacy + others))
    if any(record.native for record in legacy):
        out.paragraph("To see which C++ calls can move, give this ledger to `infinishim audit --target infiniops`.")
    for notice in dict.fromkeys(blind_spots):
        out.paragraph(f"notice: {notice}", rest="    ")
