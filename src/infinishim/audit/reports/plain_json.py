"""The report for programs. Keys may be added under the same schema number, but never changed or removed."""

import json
import sys
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, TextIO

from infinishim.audit.build_lists import Listing
from infinishim.audit.model import Site
from infinishim.audit.remedies import Remedy
from infinishim.audit.reports.common import Report, routes
from infinishim.audit.scan.cpp_tree import Place
from infinishim.audit.todo import Task
from infinishim.routing.catalogue import availability

SCHEMA = 1


def _site(site: Site, report: Report) -> dict[str, Any]:
    figures = site.figures
    return {
        "path": report.path(site.path),
        "line": site.line,
        "operator": site.entry.name,
        "kind": site.entry.kind,
        "status": site.status,
        "calls": figures.calls,
        "reasons": [vars(reason) for reason in site.reasons],
        "column": site.finding.column if site.finding else None,
        "cell": (site.finding.cell or None) if site.finding else None,
        "cell_line": (site.finding.cell_line or None) if site.finding else None,
        "use": site.use,
        "replacement": site.entry.replacement,
        "routes": routes(site),
        "verified": figures.verified,
        "mismatches": figures.mismatches,
        "worst_error": min(figures.worst_error, sys.float_info.max) if figures.verified else None,  # JSON has no inf
        "tests": figures.tests,
        "excused": site.excused,
        "new": site.is_new,
        "calls_at_least": figures.at_least,
        "todo": site.todo,
        "guarded": site.guarded,
        "backing": site.backing,
        "symbol": site.symbol or None,
        "advice": report.advice(site) or None,
        "platforms": availability(site.entry.successor) if site.entry.successor else {},
    }


def _task(task: Task, report: Report) -> dict[str, Any]:
    def places(items: Iterable[Site | Place | Listing]) -> list[dict[str, Any]]:
        return [{"path": report.path(item.path), "line": item.line} for item in items]

    return {
        "operator": task.entry.name,
        "successor": task.entry.successor,
        "sites": places(task.sites),
        "callers": places([*task.callers, *task.layers]),
        "build_lists": places(task.listings),
        "imports": places(task.imports),
    }


def _remedy(remedy: Remedy) -> dict[str, Any]:
    return {
        "changes": remedy.changes,
        "reasons": [asdict(reason) for reason in remedy.reasons],
        "sites": len(remedy.sites),
        "calls": remedy.calls,
        "share": remedy.share,
    }


def write(report: Report, file: TextIO) -> None:
    audit, comparison = report.audit, report.comparison
    document = {
        "schema": SCHEMA,
        "todo": len(report.todo),
        "done": report.is_done,
        "tasks": [_task(task, report) for task in report.tasks],
        "target": audit.target,
        "platform": audit.platform,
        "summary": {"files": len(audit.scan.paths), "calls": audit.calls, "sites": audit.counts()},
        "remedies": [_remedy(remedy) for remedy in report.remedies],
        "sites": [_site(site, report) for site in audit.sites],
        "includes": [
            {"path": report.path(path), "line": line, "text": text}
            for path, scanned in audit.scan.files.items()
            for line, text in sorted(set(scanned.findings.includes))
        ],
        "unreadable": [{"path": report.path(path), "reason": why} for path, why in audit.unreadable],
        "notices": audit.notices,
        "traces": [{**traced._asdict(), "calls": calls} for traced, calls in report.traces.ranked()],
        "baseline": comparison and {
            "failed": comparison.failed,
            "new": len(comparison.new),
            "stale": [{**key._asdict(), "count": number} for key, number in comparison.stale],
            "unreadable": comparison.unreadable,
        },
    }  # fmt: skip
    file.write(json.dumps(document, indent=2) + "\n")
