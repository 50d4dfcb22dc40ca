"""`infinishim migrate`: rewrite legacy calls as upstream's canonical ones."""

import gc
import sys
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
from infinishim.core.writing import sweep_beside, write_all
from infinishim.recorder.reading import read_with_native
from infinishim.routing.catalogue import kernel_on, platform_named, whereabouts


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
        migration = plan(audit, options)
        if write:
            sweep_beside(audit.scan.paths)
            changes = migration.changes.items()
            write_all({path: each.after for path, each in changes}, {path: each.before for path, each in changes})
    if not write:
        for path, change in migration.changes.items():
            typer.echo(change.diff(shown(path, audit.root)), nl=False)
    _list_outcomes(migration, audit, options, write)
    if check and migration.changes:
        raise typer.Exit(1)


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
    operators = sorted({site.entry.successor for site, *_ in migration.outcomes if site.entry.successor})
    if options.platform is None:
        places = [f"{name}: {whereabouts(name)}" for name in operators]
        out.section("Where upstream has the replacements (--platform keeps to one)", places)
    else:
        kernels = {name: kernel_on(name, options.platform) for name in operators}
        needs = [f"{name}: {kernel.option}" for name, kernel in kernels.items() if kernel and kernel.option]
        out.section(f"What the build for {options.platform} needs", needs)
    in_python = {str(site.entry.successor) for site, *_ in moved if site.file and site.file.is_python}
    out.section("Unreadable", [f"{shown(path, audit.root)}: {why}" for path, why in audit.unreadable])
    out.section("Notices", [*audit.notices, *migration.notices, *lacking(sorted(in_python))])
    out.heading(
        f"{verb} {count(len(moved), 'site')} in {count(len(migration.changes), 'file')}; {len(left):,} left alone."
        + (" Pass --write to apply." if moved and not written else "")
    )
