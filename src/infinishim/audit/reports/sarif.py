"""The report for code scanning: SARIF 2.1.0."""

import hashlib
import json
import os
from collections import Counter
from typing import Any, TextIO
from urllib.parse import quote

from infinishim.audit.baseline import Key, key_of
from infinishim.audit.evidence import explanation
from infinishim.audit.model import Site, relative
from infinishim.audit.reports.common import Report, advice, remarks
from infinishim.audit.text import printable
from infinishim.routing.catalogue import Entry

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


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


def _rule(entry: Entry) -> dict[str, Any]:
    what = "is deprecated" if entry.kind == "deprecated" else "can reach a deprecated operator"
    way = f"Use infini.ops.{entry.replacement}." if entry.replacement else "It has no canonical replacement."
    return {
        "id": entry.name,
        "shortDescription": {"text": f"{entry.qualified} {what}"},
        "help": {"text": way + (f" {entry.traps}." if entry.traps else "")},
        "defaultConfiguration": {"level": "warning" if entry.kind == "deprecated" else "note"},
    }


def _result(site: Site, report: Report, identity: tuple[Key, int]) -> dict[str, Any]:
    region: dict[str, Any] = {"startLine": max(site.line, 1)}
    if site.finding and site.file:
        snippet = {"text": site.file.lines[site.line - 1][:240]}
        region |= {"startColumn": site.finding.column, "endLine": site.finding.last_line, "snippet": snippet}
    details = (explanation(site.reasons) if site.status == "blocked" else []) + remarks(site)
    result = {
        "ruleId": site.entry.name,
        "level": "error" if site.is_new else "warning" if site.entry.kind == "deprecated" else "note",
        "message": _message(". ".join([f"{site.entry.name} ({site.status}): {advice(site)}", *details]) + "."),
        "locations": [_location(site.path, report, region=region)],
        "partialFingerprints": {"infinishimSite/v1": hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]},
        "properties": {"status": site.status, "calls": site.figures.calls},
    }
    if report.comparison:
        result["baselineState"] = "new" if site.is_new else "unchanged"
    if site.excused:
        result["suppressions"] = [{"kind": "inSource"}]
    return result


def write(report: Report, file: TextIO) -> None:
    audit = report.audit
    seen: Counter[Key] = Counter()
    results = []
    for site in audit.sites:
        key = key_of(site, audit)
        seen[key] += 1
        results.append(_result(site, report, (key, seen[key])))
    notifications = [
        {"level": "error", "message": _message(f"unreadable: {why}"), "locations": [_location(path, report)]}
        for path, why in audit.unreadable
    ] + [{"level": "note", "message": _message(notice)} for notice in audit.notices]
    rules = [_rule(entry) for entry in dict.fromkeys(site.entry for site in audit.sites)]
    run = {
        "tool": {"driver": {"name": "infinishim", "rules": rules}},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notifications}],
        "columnKind": "unicodeCodePoints",
        "results": results,
    }
    file.write(json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n")
