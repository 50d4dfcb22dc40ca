"""The report for code scanning: SARIF 2.1.0."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO
from urllib.parse import quote

from infinishim import __version__
from infinishim.audit.baseline import Key, key_of
from infinishim.audit.evidence import explanation
from infinishim.audit.model import Site, relative
from infinishim.audit.reports.common import BACKINGS, Report, label, remarks, way
from infinishim.audit.scan.findings import LEGACY
from infinishim.audit.text import printable
from infinishim.audit.todo import Task
from infinishim.routing.catalogue import Entry

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_MOST_RELATED = 100
"""GitHub shows no more locations for a result."""


def _message(text: str) -> dict[str, str]:
    """With the characters that SARIF reads as links and placeholders escaped."""
    escapes = {"\\": "\\\\", "[": "\\[", "]": "\\]", "{": "{{", "}": "}}"}
    return {"text": printable(text).translate(str.maketrans(escapes))}


def _location(path: str, report: Report, **more: Any) -> dict[str, Any]:
    name = relative(path, report.audit.anchor)
    try:
        uri = quote(os.fsencode(name))
    except UnicodeError:  # a ledger from a host whose file names this one cannot spell
        uri = quote(printable(name))
    artifact = {"uri": f"file://{uri}"} if uri.startswith("/") else {"uri": uri, "uriBaseId": "%SRCROOT%"}
    return {"physicalLocation": {"artifactLocation": artifact, **more}}


def _rule(entry: Entry, report: Report) -> dict[str, Any]:
    what = f"{entry.qualified} " + (
        "is deprecated" if entry.kind == "deprecated" else "can reach a deprecated operator"
    )
    return {
        "id": entry.name,
        "shortDescription": _message(what),
        "fullDescription": _message(f"{what}; {way(entry)}."),
        "help": _message(". ".join(filter(None, (f"To move, {way(entry)}", entry.traps, report.where(entry)))) + "."),
        "defaultConfiguration": {"level": "warning" if entry.kind == "deprecated" else "note"},
    }


def _region(line: int, text: str = "") -> dict[str, Any]:
    """A whole line. GitHub needs all four numbers."""
    line = max(line, 1)
    return {"startLine": line, "startColumn": 1, "endLine": line, "endColumn": max(len(text), 1) + 1}


def _site_location(site: Site, report: Report) -> dict[str, Any]:
    text = "".join(site.file.lines[site.line - 1 : site.line]) if site.file else ""
    region = _region(site.line, text) | ({"snippet": {"text": text[:240]}} if text else {})
    if (finding := site.finding) and not finding.cell:
        region |= {"startColumn": finding.column, "endLine": finding.last_line, "endColumn": finding.end_column}
    return _location(site.path, report, region=region)


def _fingerprint(identity: object) -> dict[str, str]:
    return {"infinishimSite/v1": hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]}


def _result(site: Site, report: Report, identity: tuple[Key, int], task: Task | None) -> dict[str, Any]:
    details = (explanation(site.reasons) if site.status == "blocked" else []) + remarks(site)
    todo = BACKINGS[site.backing] if site.backing and not site.todo else way(site.entry)
    result = {
        "ruleId": site.entry.name,
        "level": "error" if site.is_new else "warning" if site.entry.kind == "deprecated" else "note",
        "message": _message(". ".join([f"{site.entry.name} ({label(site)}): {todo}", *details]) + "."),
        "locations": [_site_location(site, report)],
        "partialFingerprints": _fingerprint(identity),
        "properties": {"status": site.status, "calls": site.figures.calls, "todo": site.todo},
    }
    if task and (task.callers or task.layers):
        related = [_site_location(caller, report) for caller in task.callers[:_MOST_RELATED]]
        related += [_location(path, report, region=_region(line)) for path, line, _ in task.layers[:_MOST_RELATED]]
        result["relatedLocations"] = [
            {"id": number, **location, "message": {"text": "depends on this call"}}
            for number, location in enumerate(related[:_MOST_RELATED], 1)
        ]
    if report.comparison:
        result["baselineState"] = "new" if site.is_new else "unchanged"
    return result


def _other_results(task: Task, report: Report) -> Iterator[dict[str, Any]]:
    """Build lists, unused imports, and RoPE layers with no site to hang on."""
    places = [(each.path, each.line, each.text, "is named in this build list") for each in task.listings]
    places += [(each.path, each.line, each.text, "is imported and not used") for each in task.imports]
    places += [(*each, "is what this RoPE layer calls") for each in task.layers if not task.sites]
    seen: Counter[tuple[str, str]] = Counter()
    for path, line, text, what in places:
        seen[path, text] += 1
        yield {
            "ruleId": task.entry.name,
            "level": "note",
            "message": _message(f"{task.entry.name} {what}."),
            "locations": [_location(path, report, region=_region(line, text))],
            "partialFingerprints": _fingerprint(
                (relative(path, report.audit.anchor), task.entry.name, text, seen[path, text])
            ),
        }


def _results(report: Report) -> list[dict[str, Any]]:
    """GitHub makes an alert of every result, suppressed or not, so an excused or a folded site has none."""
    tasks = {site: task for task in report.tasks for site in task.sites}
    shown = {*report.todo, *(site for site in report.flagged if not site.excused)}
    seen: Counter[Key] = Counter()
    results = []
    for site in report.audit.sites:
        key = key_of(site, report.audit.anchor)
        seen[key] += 1
        if site in shown:
            results.append(_result(site, report, (key, seen[key]), tasks.get(site)))
    results.sort(key=lambda result: not result["properties"]["todo"])
    return results + [result for task in report.tasks for result in _other_results(task, report)]


def write(report: Report, file: TextIO) -> None:
    audit, results = report.audit, _results(report)
    notifications = [
        {"level": "error", "message": _message(f"unreadable: {why}"), "locations": [_location(path, report)]}
        for path, why in audit.unreadable
    ] + [{"level": "note", "message": _message(notice)} for notice in (report.lead, *report.traced, *audit.notices)]
    used = {result["ruleId"] for result in results}
    rules = [_rule(entry, report) for entry in LEGACY if entry.name in used]
    run = {
        "tool": {"driver": {"name": "infinishim", "version": __version__, "rules": rules}},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notifications}],
        "columnKind": "unicodeCodePoints",
        "results": results,
    }
    file.write(json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n")
