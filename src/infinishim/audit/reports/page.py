"""The report as one HTML page that loads nothing else."""

import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple, TextIO

import jinja2
from markupsafe import Markup

from infinishim.audit.evidence import route_name
from infinishim.audit.model import STATUSES, Site
from infinishim.audit.reports.common import BACKINGS, Report, by_file, place, remarks
from infinishim.audit.text import count, percent, printable

_LAYOUTS_SHOWN = 4


class Layout(NamedTuple):
    route: str
    calls: int
    lines: list[str]


def _layouts(site: Site) -> list[Layout]:
    """The most frequent first, and those that block the site before all."""
    calls: Counter[tuple[str, tuple[str, ...]]] = Counter()
    for record in site.evidence:
        calls["from C++" if record.native else route_name(record.decision), tuple(record.call.layout())] += (
            record.figures.calls
        )
    layouts = [Layout(route, number, list(lines)) for (route, lines), number in calls.most_common()]
    return sorted(layouts, key=lambda layout: not layout.route.startswith("legacy"))


def _snippet(site: Site) -> list[tuple[int, str, bool]]:
    """Without the indentation that its lines share, and with the site's own lines marked."""
    lines = [(number, line.expandtabs(4)) for number, line in site.snippet]
    indent = min((len(line) - len(line.lstrip()) for _, line in lines if line.strip()), default=0)
    last = site.finding.last_line if site.finding else site.line
    return [(number, line[indent:], site.line <= number <= last) for number, line in lines]


def _by_operator(sites: list[Site]) -> list[tuple[str, Counter[str]]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for site in sites:
        counts[site.entry.name][site.status] += 1
    return sorted(counts.items(), key=lambda item: (-item[1].total(), item[0]))


def _shown(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def write(report: Report, file: TextIO) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined,
        trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True, finalize=_shown,
    )  # fmt: skip
    environment.filters.update(number="{:,}".format, percent=percent, counted=count)
    audit = report.audit
    counts = {status: sum(site.status == status for site in report.todo) for status in STATUSES}
    judged = " on ".join(filter(None, (audit.target, audit.platform)))
    page = environment.get_template("page.html.j2").render(
        report=report, audit=audit, project=os.path.basename(audit.root), statuses=STATUSES, counts=counts,
        operators=_by_operator(report.todo), layouts=_layouts, layouts_shown=_LAYOUTS_SHOWN, snippet=_snippet,
        place=place, by_file=by_file, backings=BACKINGS, remarks=remarks, judged=judged,
        unreadable=[f"{report.path(path)}: {why}" for path, why in audit.unreadable],
    )  # fmt: skip
    file.write(page)
