"""`infinishim migrate`: rewrite legacy calls as upstream's canonical ones."""

import gc
import os
import sys
from collections import defaultdict
from typing import Annotated

import typer

from infinishim.audit.codemod import TARGET, Migration, plan
from infinishim.audit.codemod.installed import lacking
from infinishim.audit.codemod.outcome import Options
from infinishim.audit.evidence import explanation
from infinishim.audit.join import join
from infinishim.audit.model import Audit, shown
from infinishim.audit.scan import scan
from infinishim.audit.text import Printer, count
from infinishim.cli.audit import Excludes, Ledgers, Paths
from infinishim.cli.usage import bad_input, fail
from infinishim.core.writing import same_file, sweep_beside, write_all
from infinishim.recorder.reading import read_with_native
from infinishim.routing.catalogue import PLATFORMS, Entry, availability, kernel_on, platform_named, whereabouts


def command(
    paths: Paths,
    ledger: Ledgers = None,
    write: Annotated[bool, typer.Option("--write", help="Change the files, and show no diff.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Exit 1 if a call could be rewritten.")] = False,
    exclude: Excludes = None,
    platform: Annotated[
        str | None, typer.Option(metavar="NAME", help="Rewrite only to what upstream has there, such as nvidia or cpu.")
    ] = None,
    guard: Annotated[
        bool, typer.Option("--guard", help="Make C++ attention calls test their layout, and keep legacy for the rest.")
    ] = False,
    unsafe_fixes: Annotated[
        bool, typer.Option("--unsafe-fixes", help="Also make the rewrites that change results, and say how.")
    ] = False,
) -> None:
    """Rewrite legacy calls as canonical infini.ops calls. Shows a diff, unless told to --write."""
    if write and check:
        fail("--write changes files and --check promises not to; needs one of them")
    gc.set_threshold(50_000)  # syntax trees are many objects
    with bad_input():
        options = Options(guard, None if platform is None else platform_named(platform), unsafe_fixes)
        reading = read_with_native(*ledger) if ledger else None
        audit = join(scan(paths, exclude or ()), reading, TARGET if reading and reading.records else None)
        migration = plan(audit, options, reading.records if reading else ())
        if write:
            sweep_beside(audit.scan.paths)
            changes = migration.changes.items()
            write_all({path: each.after for path, each in changes}, {path: each.before for path, each in changes})
    if not write:
        for path, change in migration.changes.items():
            typer.echo(change.diff(_name_in_diff(path, audit.root)), nl=False)
        if migration.changes and not same_file(audit.root, os.curdir):
            migration.notices.append(f"the diff's paths start at {audit.root}; apply it there")
    _list_outcomes(migration, audit, options, write)
    if check and migration.changes:
        raise typer.Exit(1)


def _name_in_diff(path: str, root: str) -> str:
    """That of the file itself, as `git apply` follows no link."""
    return os.path.relpath(os.path.realpath(path), os.path.realpath(root)).replace(os.sep, "/")


def _platform_notes(entries: set[Entry], platform: str | None) -> tuple[str, list[str]]:
    """A title, and a line for each replacement that there is something to say of."""
    places: dict[str, set[str]] = defaultdict(set)
    for entry in entries:
        if entry.successor:
            places[entry.successor].update(availability(entry.twin.name) if entry.twin else ())
    lines = []
    for name, of_legacy in sorted(places.items()):
        if platform is None:
            lost = ", ".join(each for each in PLATFORMS if each in of_legacy and not kernel_on(name, each))
            lines.append(
                f"{name}: {whereabouts(name)}" + (f". Not {lost}, where the old operator runs" if lost else "")
            )
        elif (kernel := kernel_on(name, platform)) and kernel.option:
            lines.append(f"{name}: {kernel.option}")
    if platform is None:
        return "Where upstream has the replacements (--platform keeps to one)", lines
    return f"What the build for {platform} needs", lines


def _list_outcomes(migration: Migration, audit: Audit, options: Options, written: bool) -> None:
    """On stderr, so that stdout is a patch."""
    out = Printer(sys.stderr)
    moved = [outcome for outcome in migration.outcomes if not outcome.reasons]
    left = [outcome for outcome in migration.outcomes if outcome.reasons]
    verb = "Rewrote" if written else "Would rewrite"
    for title, outcomes in ((verb, moved), ("Left alone", left)):
        if outcomes:
            out.heading(title)
        for site, reasons, note, replacement in outcomes:
            arrow = "" if reasons else f" -> {replacement or site.entry.successor}"
            out.line(f"  {shown(site.path, audit.root)}:{site.line}  {site.entry.name}{arrow}")
            label = "advice:" if reasons else "review:"
            out.details(explanation(reasons))
            if "\n" in note:  # code, which is not wrapped
                out.details([label])
                for line in note.splitlines():
                    out.line(f"      {line}".rstrip())
            elif note:
                out.details([f"{label} {note}"])
    out.section(*_platform_notes({site.entry for site, *_ in migration.outcomes}, options.platform))
    in_python = {str(site.entry.successor) for site, *_ in moved if site.file and site.file.is_python}
    out.section("Unreadable", [f"{shown(path, audit.root)}: {why}" for path, why in audit.unreadable])
    out.section("Notices", [*audit.notices, *migration.notices, *lacking(sorted(in_python))])
    out.heading(
        f"{verb} {count(len(moved), 'site')} in {count(len(migration.changes), 'file')}; {len(left):,} left alone."
        + (" Pass --write to apply." if moved and not written else "")
    )
