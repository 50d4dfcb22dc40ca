"""The report for a pull request."""

import re
from collections.abc import Iterator, Sequence
from typing import TextIO

from infinishim.audit.model import Site
from infinishim.audit.reports.common import BACKINGS, Report, by_file, label, place, remarks
from infinishim.audit.text import count, printable
from infinishim.audit.todo import Task

_MOST_CHARACTERS = 65_536
"""In a comment on GitHub."""
_MOST_ITEMS = (200, 100, 50, 20, 5, 1)
"""In a list. The first to fit is taken."""

_MARKUP = re.compile(r"[\\`*\[\]<>|&~@#$!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def _text(text: str) -> str:
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", printable(text))


def _code(text: str) -> str:
    return f"`{text}`" if re.fullmatch(r"[\w./:+ -]+", text) else _text(text)


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return "\n".join([f"{fence}cpp", *map(printable, text.expandtabs(4).split("\n")), fence])


class _Page:
    """Each of its lists has `most` items at most."""

    def __init__(self, report: Report, most: int) -> None:
        self._report, self._most = report, most

    def _place(self, site: Site) -> str:
        return _code(place(site, self._report.path(site.path)))

    def _cut(self, items: Sequence[str], prefix: str = "") -> Iterator[str]:
        yield from (prefix + item for item in items[: self._most])
        if len(items) > self._most:
            yield f"{prefix or chr(10)}And {len(items) - self._most:,} more, which the other formats list."

    def _row(self, site: Site) -> str:
        why = [f"{_code(reason.code)} {_text(reason.message)}" for reason in site.reasons]
        why += map(_text, [*([BACKINGS[site.backing]] if site.backing else []), *remarks(site)])
        status = f"**{label(site)}**" if site.is_new else label(site)
        return f"| {self._place(site)} | `{site.entry.name}` | {status} | {site.calls_shown} | {'<br>'.join(why)} |"

    def _table(self, sites: Sequence[Site]) -> Iterator[str]:
        if sites:
            yield from ("", "| Site | Operator | Status | Calls | Why |", "|---|---|---|--:|---|")
            urgent = sorted(sites, key=lambda site: (not site.is_new, site.status != "blocked"))
            yield from self._cut([self._row(site) for site in urgent])

    def _advice(self, sites: Sequence[Site]) -> Iterator[str]:
        advised = [(site, code) for site in sites if (code := self._report.code(site))]
        yield from self._cut([f"\nAt {self._place(site)}:\n\n{_fenced(code)}" for site, code in advised])

    def _task(self, task: Task) -> Iterator[str]:
        report, entry = self._report, task.entry
        yield from ("", f"### `{entry.name}`", "")
        if task.sites or task.layers:
            yield from (f"- {line}" for line in (report.way(entry), entry.traps, report.where(entry)) if line)
        callers, glue = report.callers(task)
        if task.callers:
            folded = f" ({len(glue):,} in tests and bindings)" if glue else ""
            yield f"- reached by {count(len(task.callers), 'caller')}{folded}"
            yield from self._cut([self._place(site) for site in callers], "    - ")
        if task.layers:
            yield f"- reached through `RoPE::forward` by {count(len(task.layers), 'use')} of the layer"
            files = [f"{_code(report.path(path))}: {lines}" for path, lines in by_file(task.layers)]
            yield from self._cut(files, "    - ")
        for what, listings in (("named in a build list", task.listings), ("imported and not used", task.imports)):
            listed = [_code(f"{report.path(listing.path)}:{listing.line}") for listing in listings]
            yield from self._cut([f"{what}: {each}" for each in listed], "- ")
        yield from self._advice(task.sites)

    def lines(self) -> Iterator[str]:
        report, audit = self._report, self._report.audit
        judged = " on ".join(filter(None, (audit.target, audit.platform)))
        yield "## infinishim audit" + (f": {_text(judged)}" if judged else "")
        yield from ("", f"**{_text(report.lead)}.**" + (f" {report.verdict}." if report.verdict else ""))
        yield from self._table(report.todo)
        for task in report.tasks:
            yield from self._task(task)
        if report.remedies:
            yield from ("", "### Remedies", "")
        for rank, remedy in enumerate(report.remedies[: self._most], 1):
            yield f"{rank}. **{_text(remedy.title)}**: {remedy.gain}"
            yield from self._cut([f"{_code(each.code)} {_text(each.message)}" for each in remedy.reasons], "    - ")
        yield from ("", "### All sites", "")
        yield " ".join(f"{_text(line)}." for line in (report.headline, report.traffic) if line)
        yield from self._table(report.flagged)
        yield from self._advice(report.flagged)
        if report.fold:
            yield from ("", f"<details><summary>{report.fold}</summary>")
            yield from (*self._table(report.folded), *self._advice(report.folded), "", "</details>")
        for title, items in (
            ("Calls traced by InfiniOps", [*map(_text, report.traced)]),
            ("Unreadable", [f"{_code(report.path(path))}: {_text(why)}" for path, why in audit.unreadable]),
            ("Stale in the baseline", [*map(_text, report.stale)]),
            ("Notices", [*map(_text, audit.notices)]),
        ):
            if items:
                yield from ("", f"### {title}", "", *self._cut(items, "- "))


def write(report: Report, file: TextIO) -> None:
    for most in _MOST_ITEMS:
        text = "".join(f"{line}\n" for line in _Page(report, most).lines())
        if len(text) <= _MOST_CHARACTERS:
            break
    file.write(text)
