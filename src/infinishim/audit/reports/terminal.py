"""The report for a terminal or a log."""

from typing import TextIO

from infinishim.audit.evidence import explanation
from infinishim.audit.model import Site, shown
from infinishim.audit.reports.common import BACKINGS, Report, by_file, label, place, remarks
from infinishim.audit.text import Printer, Row, count
from infinishim.audit.todo import Task

_STYLES = {"ready": "green", "blocked": "yellow", "unseen": "dim", "no-replacement": "magenta"}
_SAID_ONCE = ("no-replacement", "native")
"""Reasons that the status or the last lines give."""


def _style(site: Site) -> str:
    return "red" if site.is_new or site.figures.mismatches else _STYLES[site.status]


def _details(site: Site) -> list[str]:
    return explanation([reason for reason in site.reasons if reason.code not in _SAID_ONCE]) + remarks(site)


class _Writer:
    def __init__(self, report: Report, file: TextIO) -> None:
        self._report, self._out = report, Printer(file)

    def _path(self, path: str) -> str:
        return shown(path, self._report.audit.root)

    def _place(self, site: Site) -> str:
        return place(site, self._path(site.path))

    def _task(self, task: Task) -> None:
        out, entry = self._out, task.entry
        out.heading(entry.name)
        if task.sites or task.layers:
            behind = BACKINGS["unknown"] if entry.kind == "entry-point" else ""
            for sentence in filter(None, (self._report.way(entry), self._report.where(entry), behind)):
                out.paragraph(sentence, "  ", "    ")
        for site in task.sites:
            calls = f"{site.calls_shown} call{'s' * (site.figures.calls != 1)}  " if site.records else ""
            out.line(f"  > {self._place(site)}  {calls}", label(site), _style(site))
            out.details(_details(site))
        self._dependants(task)
        for listing in task.listings:
            out.line(f"  named in a build list: {self._path(listing.path)}:{listing.line}")
        for listing in task.imports:
            out.line(f"  imported and not used: {self._path(listing.path)}:{listing.line}")

    def _dependants(self, task: Task) -> None:
        out = self._out
        callers, glue = self._report.callers(task)
        if task.callers:
            names = " and ".join(dict.fromkeys(site.entry.name for site in task.callers))
            folded = f" ({len(glue):,} in tests and bindings)" if glue else ""
            out.line(f"  reached through {names} by {count(len(task.callers), 'caller')}{folded}{':' * bool(callers)}")
        for site in callers:
            out.line(f"    {self._place(site)}" + f"  {site.status}" * bool(site.records))
        if task.layers:
            out.line(f"  reached through RoPE::forward by {count(len(task.layers), 'use')} of the layer:")
        for path, lines in by_file(task.layers):
            out.line(f"    {self._path(path)}:{lines}")

    def _row(self, site: Site) -> Row:
        behind = [BACKINGS[site.backing]] if site.backing else []
        cells = (self._place(site), site.entry.name, site.calls_shown, label(site))
        return Row(cells, behind + _details(site), _style(site))

    def _remedies(self) -> None:
        report, out = self._report, self._out
        if report.remedies:
            out.heading("Remedies" + (f" for {report.audit.target}" if report.audit.target else "") + ", best first")
        for rank, remedy in enumerate(report.remedies, 1):
            out.paragraph(f"{remedy.title}: {remedy.gain}", f"{rank:>2}. ", "    ")
            out.details([str(reason) for reason in remedy.reasons])

    def write(self) -> None:
        report, audit, out = self._report, self._report.audit, self._out
        out.line(styled=report.lead)
        for task in report.tasks:
            self._task(task)
        if report.flagged:
            out.heading("Other sites")
            out.table("status", [self._row(site) for site in report.flagged])
        if report.fold:
            out.line()
            out.paragraph(f"{report.fold}. --kind entry-point lists them.")
        self._remedies()
        out.section("Calls traced by InfiniOps", report.traced)
        if report.tasks or audit.sites or report.traced:
            out.line()
        out.line(styled=report.headline)
        if report.traffic:
            out.line(report.traffic)
        elif report.todo and not audit.has_ledger:
            native = "" if all(site.file and site.file.is_python for site in report.todo) else " --native"
            out.paragraph(f"To see which can move, record with `infinishim run{native}` and pass --ledger.")
        out.section("Unreadable", [f"{self._path(path)}: {why}" for path, why in audit.unreadable])
        out.section("Notices", audit.notices)
        out.section("Stale in the baseline; --write-baseline drops them", report.stale)
        if report.comparison:
            out.heading(report.verdict)
            for site in report.comparison.new:
                out.line(f"  {self._place(site)}  {site.entry.name}")
            for path in report.comparison.unreadable:
                out.line(f"  {path}  unreadable")


def write(report: Report, file: TextIO) -> None:
    _Writer(report, file).write()
