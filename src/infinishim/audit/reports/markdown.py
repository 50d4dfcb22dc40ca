"""The report for a pull request."""

import re
from collections.abc import Iterator
from typing import TextIO

from infinishim.audit.model import Site
from infinishim.audit.reports.common import Report, label, remarks
from infinishim.audit.text import printable

_MOST_ROWS = 200
"""GitHub takes 65,536 characters in a comment."""

_MARKUP = re.compile(r"[\\`*\[\]<>|&~@#$!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def _text(text: str) -> str:
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", printable(text))


def _code(text: str) -> str:
    return f"`{text}`" if re.fullmatch(r"[\w./:+ -]+", text) else _text(text)


def _row(site: Site, report: Report) -> str:
    why = [f"{_code(reason.code)} {_text(reason.message)}" for reason in site.reasons] + [*map(_text, remarks(site))]
    status = f"**{label(site)}**" if site.is_new else label(site)
    place = _code(f"{report.path(site.path)}:{site.line}")
    return f"| {place} | `{site.entry.name}` | {status} | {site.figures.calls:,} | {'<br>'.join(why)} |"


def _lines(report: Report) -> Iterator[str]:
    audit = report.audit
    yield "## infinishim audit" + (f": {_text(audit.target)}" if audit.target else "")
    if report.remedies:
        yield from ("", "### Remedies", "")
        for rank, remedy in enumerate(report.remedies, 1):
            yield f"{rank}. **{_text(remedy.title)}**: {remedy.gain}"
            yield from (f"    - {_code(reason.code)} {_text(reason.message)}" for reason in remedy.reasons)
        yield from ("", "### Sites")
    yield from ("", " ".join(f"{_text(line)}." for line in (report.headline, report.traffic, report.verdict) if line))
    if audit.sites:
        yield from ("", "| Site | Operator | Status | Calls | Why |", "|---|---|---|--:|---|")
        urgent = sorted(audit.sites, key=lambda site: (not site.is_new, site.status != "blocked"))
        yield from (_row(site, report) for site in urgent[:_MOST_ROWS])
        if len(urgent) > _MOST_ROWS:
            yield from ("", f"And {len(urgent) - _MOST_ROWS:,} more, which the other formats list.")
    unreadable = [f"{_code(report.path(path))}: {_text(why)}" for path, why in audit.unreadable]
    for title, items in (
        ("Unreadable", unreadable),
        ("Stale in the baseline", [*map(_text, report.stale)]),
        ("Notices", [*map(_text, audit.notices)]),
    ):
        if items:
            yield from ("", f"### {title}", "", *(f"- {item}" for item in items))


def write(report: Report, file: TextIO) -> None:
    file.writelines(f"{line}\n" for line in _lines(report))
