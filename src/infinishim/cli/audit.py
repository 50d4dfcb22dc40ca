"""`infinishim audit`: list every legacy call site, whether it can move, and what to change."""

import atexit
import enum
import gc
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from infinishim.audit import baseline as baselines
from infinishim.audit import reports
from infinishim.audit.join import join
from infinishim.audit.scan import scan
from infinishim.audit.scan.languages import CPP, PYTHON
from infinishim.audit.text import printable
from infinishim.audit.traces import Traces, read_traces
from infinishim.cli.usage import bad_input, fail
from infinishim.core.writing import same_file, write_file
from infinishim.recorder.reading import read_with_native
from infinishim.routing.catalogue import PLATFORMS
from infinishim.routing.ledger.records import Reading, is_ledger


class Format(str, enum.Enum):
    terminal = "terminal"
    json = "json"
    markdown = "markdown"
    sarif = "sarif"
    html = "html"


class Kind(str, enum.Enum):
    deprecated = "deprecated"
    entry_point = "entry-point"


Paths = Annotated[list[Path], typer.Argument(help="Source files and folders.")]
Ledgers = Annotated[list[Path] | None, typer.Option(metavar="DIR", help="Recorded calls. May be repeated.")]
Excludes = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Leave out, as in .gitignore. May be repeated.")
]


def command(
    paths: Paths,
    format: Annotated[Format, typer.Option(help="Of the report.")] = Format.terminal,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write it here.")] = None,
    ledger: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="Recorded calls, or INFINI_OPS_TRACE_CALLS logs. May be repeated."),
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="Replay the calls on a provider, such as fa2, or on infiniops.")
    ] = None,
    finite_cache: Annotated[
        bool, typer.Option("--finite-cache", help="For --target: promise no NaN in unused slots.")
    ] = False,
    exclude: Excludes = None,
    baseline: Annotated[Path | None, typer.Option(metavar="FILE", help="Exit 1 on a site not listed here.")] = None,
    write_baseline: Annotated[Path | None, typer.Option(metavar="FILE", help="List today's sites here.")] = None,
    platform: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"Judge for upstream's build on one of {', '.join(PLATFORMS)}.")
    ] = None,
    kind: Annotated[Kind | None, typer.Option(help="Show, and gate on, only the sites of this kind.")] = None,
) -> None:
    """List what is left to migrate in Python and C++ sources, and say what blocks each call."""
    if finite_cache and target is None:
        fail("--finite-cache changes how calls are replayed; needs --target")
    gc.set_threshold(50_000)  # syntax trees are many objects, and hold no cycles
    atexit.register(gc.freeze)  # spares the slow last garbage collection
    with bad_input():
        accepted = baselines.load(baseline) if baseline else None
        only = kind.value if kind else None
        traces = read_traces(ledger or ())
        audit = join(scan(paths, exclude or ()), _reading(ledger or [], traces), target, finite_cache, platform)
        audit.notices += traces.notices
        _check_outputs(output, write_baseline, baseline, [*(ledger or ()), *map(Path, traces.files)], audit.scan.paths)
        report = reports.Report(audit, baselines.compare(audit, accepted, only) if accepted else None, only, traces)
        if output:
            write_file(output, _rendered(format, report))
        if write_baseline:
            renewed = accepted if baseline and same_file(baseline, write_baseline) else None
            write_file(write_baseline, baselines.dump(audit, renewed, only))
    remarks = [f"Wrote the baseline {write_baseline}"] if write_baseline else []
    if output is None and format is Format.terminal:
        reports.write(format.value, report, sys.stdout)
    else:  # what a person must not miss goes to stderr as well
        remarks += [*(f"notice: {notice}" for notice in audit.notices), report.verdict]
        if output:
            remarks.append(f"{report.lead}. {report.headline}. Wrote {output}")
        else:
            typer.echo(_rendered(format, report).encode(), nl=False)  # UTF-8, whatever the locale
    for remark in filter(None, remarks):
        print(printable(remark), file=sys.stderr)
    if report.comparison and report.comparison.failed:
        raise typer.Exit(1)


def _reading(places: list[Path], traces: Traces) -> Reading | None:
    """None if the places hold trace logs alone, which name no site."""
    reading = read_with_native(*(place for place in places if os.path.realpath(place) not in traces.files))
    return reading if reading.records or reading.notices or (places and not traces.files) else None


def _check_outputs(
    output: Path | None, new_baseline: Path | None, baseline: Path | None, ledgers: list[Path], sources: list[str]
) -> None:
    """Refuse to write over what the command reads, under whichever name, or what it could read another time."""
    recorded = [file for place in ledgers for file in (place.rglob("*.jsonl") if place.is_dir() else [place])]
    for option, path in (("--output", output), ("--write-baseline", new_baseline)):
        others: dict[str, Sequence[str | Path]] = {
            "one of the scanned sources": sources,
            "a file of the ledger": recorded,
        }
        if option == "--output":
            others["the baseline"] = list(filter(None, (baseline, new_baseline)))
        for what, files in others.items():
            if path and any(same_file(path, file) for file in files):
                fail(f"{option} is {path}, which is {what}; needs another name")
        if path and is_ledger(path):
            fail(f"{option} is {path}, which is a ledger; needs another name")
        if path and path.is_file() and path.suffix.lower() in (*PYTHON, *CPP, ".ipynb"):
            fail(f"{option} is {path}, which is a source file; needs another name")
    if output and baselines.is_baseline(output):
        fail(f"--output is {output}, which is a baseline; needs another name")


def _rendered(format: Format, report: reports.Report) -> str:
    document = io.StringIO()
    reports.write(format.value, report, document)
    return document.getvalue()
