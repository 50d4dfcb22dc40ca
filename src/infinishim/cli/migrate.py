"""`infinishim migrate`: rewrite legacy Python calls as upstream's canonical ones."""

import sys
from typing import Annotated

import typer

from infinishim.audit.codemod import TARGET, Migration, plan
from infinishim.audit.evidence import explanation
from infinishim.audit.join import join
from infinishim.audit.model import Audit, shown
from infinishim.audit.scan import scan
from infinishim.audit.text import Printer, count, printable
from infinishim.audit.writing import write_all
from infinishim.cli.audit import Excludes, Ledgers, Paths
from infinishim.cli.usage import bad_input, fail
from infinishim.routing.ledger.records import read_ledgers


def command(
    paths: Paths,
    ledger: Ledgers = None,
    write: Annotated[bool, typer.Option("--write", help="Change the files, and show no diff.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Exit 1 if a call could be rewritten.")] = False,
    exclude: Excludes = None,
) -> None:
    """Rewrite legacy Python calls as canonical infini.ops calls. Shows a diff, unless told to --write."""
    if write and check:
        fail("--write changes files and --check promises not to; needs one of them")
    with bad_input():
        reading = read_ledgers(*ledger) if ledger else None
        audit = join(scan(paths, exclude or ()), reading, TARGET if reading and reading.records else None)
        migration = plan(audit)
        if write:
            write_all({path: change.after.encode(change.encoding) for path, change in migration.changes.items()})
    if not write:
        for path, change in migration.changes.items():
            typer.echo(change.diff(printable(shown(path, audit.root))).encode(), nl=False)
    _list_outcomes(migration, audit, write)
    if check and migration.changes:
        raise typer.Exit(1)


def _list_outcomes(migration: Migration, audit: Audit, written: bool) -> None:
    """On stderr, so that stdout is a patch."""
    out = Printer(sys.stderr)
    moved = [outcome for outcome in migration.outcomes if not outcome.reasons]
    left = [outcome for outcome in migration.outcomes if outcome.reasons]
    verb = "Rewrote" if written else "Would rewrite"
    for title, outcomes in ((verb, moved), ("Left alone", left)):
        if outcomes:
            out.heading(title)
        for site, reasons, note in outcomes:
            arrow = "" if reasons else f" -> {site.entry.replacement}"
            out.line(f"  {shown(site.path, audit.root)}:{site.line}  {site.entry.name}{arrow}")
            out.details(explanation(reasons) + [f"{'advice' if reasons else 'review'}: {note}"] * bool(note))
    out.section("Unreadable", [f"{shown(path, audit.root)}: {why}" for path, why in audit.unreadable])
    out.section("Notices", audit.notices)
    out.heading(
        f"{verb} {count(len(moved), 'site')} in {count(len(migration.changes), 'file')}; {len(left):,} left alone."
        + (" Pass --write to apply." if moved and not written else "")
    )
