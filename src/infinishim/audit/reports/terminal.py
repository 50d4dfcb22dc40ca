"""The report for a terminal or a log."""

from typing import TextIO

from infinishim.audit.evidence import explanation
from infinishim.audit.model import Site, shown
from infinishim.audit.reports.common import Report, label, remarks
from infinishim.audit.text import Printer, Row

_STYLES = {"ready": "green", "blocked": "yellow", "unseen": "dim", "no-replacement": "magenta"}


def _row(site: Site, root: str) -> Row:
    cells = (f"{shown(site.path, root)}:{site.line}", site.entry.name, f"{site.figures.calls:,}", label(site))
    reasons = explanation(site.reasons) if site.status == "blocked" else []
    style = "red" if site.is_new or site.figures.mismatches else _STYLES[site.status]
    return Row(cells, reasons + remarks(site), style)


def write(report: Report, file: TextIO) -> None:
    audit, out = report.audit, Printer(file)
    if report.remedies:
        out.line(styled="Remedies" + (f" for {audit.target}" if audit.target else "") + ", best first")
        for rank, remedy in enumerate(report.remedies, 1):
            out.paragraph(f"{remedy.title}: {remedy.gain}", f"{rank:>2}. ", "    ")
            out.details([str(reason) for reason in remedy.reasons])
        out.line()
    out.line(styled=report.headline)
    if report.traffic:
        out.line(report.traffic)
    elif audit.sites and not audit.has_ledger:
        out.line("To see which can move, record a run with `infinishim run` and pass --ledger.")
    if audit.sites:
        out.line()
        out.table("status", [_row(site, audit.root) for site in audit.sites])
    out.section("Unreadable", [f"{shown(path, audit.root)}: {why}" for path, why in audit.unreadable])
    out.section("Notices", audit.notices)
    out.section("Stale in the baseline; --write-baseline drops them", report.stale)
    if report.comparison:
        out.heading(report.verdict)
        for site in report.comparison.new:
            out.line(f"  {shown(site.path, audit.root)}:{site.line}  {site.entry.name}")
        for path in report.comparison.unreadable:
            out.line(f"  {path}  unreadable")
