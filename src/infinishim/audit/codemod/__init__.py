"""Plan the rewrite of legacy calls as upstream's canonical ones, a file at a time."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from infinishim.audit.codemod import module
from infinishim.audit.codemod.change import Change, NewFile
from infinishim.audit.codemod.cpp import CppRewriter
from infinishim.audit.codemod.outcome import Edit, Options, Outcome
from infinishim.audit.codemod.tree import Tree
from infinishim.audit.model import Audit, Site, shown
from infinishim.audit.scan import File
from infinishim.audit.scan.source import UnreadableError, decode, read_bytes
from infinishim.core.reasons import Reason
from infinishim.routing.catalogue import missing_on
from infinishim.routing.ledger.records import Record, source_digest

TARGET = "infiniops"

_NO_PROVIDER = Reason(
    "policy",
    "no provider that the policy names took the call, and a canonical call cannot fall back; needs one that does",
    'add "sdpa" to `providers`, and record again',
)

Rewriter = Callable[[File, str, list[Site], Options], tuple[list[Edit], list[Outcome]]]


@dataclass
class Migration:
    changes: dict[str, Change | NewFile] = field(default_factory=dict)
    """By absolute path."""
    outcomes: list[Outcome] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def plan(audit: Audit, options: Options, as_run: Iterable[Record] = ()) -> Migration:
    """What to rewrite, given an audit against `TARGET`. Nothing is written.

    Args:
        as_run: The audit's records, with the routes that they really took.
    """
    migration = Migration()
    candidates = defaultdict(list)
    unserved = {(record.path, record.line, record.call) for record in as_run if _had_no_provider(record)}
    for site in audit.sites:
        fitting = (record for record in site.records if record.decision.route == "canonical")
        if any((record.path, record.line, record.call) in unserved for record in fitting):
            migration.outcomes.append(Outcome(site, (_NO_PROVIDER,)))
        elif reason := _objection(site, options):
            migration.outcomes.append(Outcome(site, (reason,)))
        else:
            candidates[site.path].append(site)
    cpp = CppRewriter(audit)
    python = partial(module.rewrite, tree=Tree(audit.scan), root=audit.root)
    roots = [os.path.realpath(path) for path in audit.scan.walk.paths]
    written_as: dict[str, str] = {}
    for path, sites in candidates.items():
        file, real = audit.scan.files[path], os.path.realpath(path)
        try:
            if not any(map(Path(real).is_relative_to, roots)):
                raise _Outside(f"it is a link to {real}, which is outside the scanned paths")
            if written_as.setdefault(real, path) != path:
                raise UnreadableError(f"it is the same file as {shown(written_as[real], audit.root)}")
            change, outcomes = _rewrite_file(python if file.is_python else cpp, file, sites, options)
        except (UnreadableError, RecursionError) as error:
            remedy = "name that file too" if isinstance(error, _Outside) else "rewrite it by hand"
            migration.outcomes += [Outcome(site, (Reason("file", str(error), remedy),)) for site in sites]
            continue
        migration.outcomes += outcomes
        if change.after != change.before:
            migration.changes[path] = change
            if os.path.islink(path):
                migration.notices.append(f"{shown(path, audit.root)} is a link; the file that changes is {real}")
    migration.changes |= cpp.new_files(migration.changes)
    migration.notices += cpp.build_notices(migration.outcomes)
    migration.outcomes.sort(key=lambda outcome: (outcome.site.path, outcome.site.line))
    return migration


class _Outside(UnreadableError):
    """Of a file that no one asked to have written."""


def _had_no_provider(record: Record) -> bool:
    """Whether it fell back because the policy names providers that refuse it, and not the one that takes any call."""
    decision = record.decision
    return decision.route == "legacy" and not record.native and {"canonical", "sdpa"}.isdisjoint(decision.refusals)


def _objection(site: Site, options: Options) -> Reason | None:
    """To a rewrite in any language, whatever the code around the site."""
    if site.excused:
        return Reason("excused", "a comment excuses it", "remove the comment")
    if site.entry.successor is None:
        return site.reasons[0]
    if site.finding is None:
        return Reason("run-time", "the call was seen only at run time", "call it by its own name")
    if site.finding.cell:
        return Reason("file", f"it is in cell {site.finding.cell} of a notebook", "rewrite it by hand")
    if site.finding.indirect:
        return Reason("alias", "it gets the operator through another module", "import the operator in this one")
    return missing_on(site.entry.successor, options.platform) if options.platform else None


def _rewrite_file(rewriter: Rewriter, file: File, sites: list[Site], options: Options) -> tuple[Change, list[Outcome]]:
    data = read_bytes(file.path)
    if source_digest(data) != file.digest:
        raise UnreadableError("it changed while it was being read")
    source = decode(data, python=file.is_python)
    edits, outcomes = rewriter(file, source.text, sites, options)
    return Change(data, source, edits), outcomes
