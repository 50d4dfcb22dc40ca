"""Rewrite legacy Python calls as upstream's canonical `infini.ops` calls."""

import difflib
from dataclasses import dataclass, field
from typing import NamedTuple

from infinishim.audit.codemod.cpp_advice import cpp_advice
from infinishim.audit.codemod.document import lines_of
from infinishim.audit.codemod.exports import Exports
from infinishim.audit.codemod.fixer import Declined
from infinishim.audit.codemod.module import Module, Outcome, check_site
from infinishim.audit.model import Audit, Site
from infinishim.audit.scan import File
from infinishim.audit.scan.python import parse
from infinishim.audit.scan.source import UnreadableError, decode, read_bytes, unix_lines
from infinishim.core.reasons import Reason
from infinishim.routing.ledger.records import source_digest

TARGET = "infiniops"

_CPP = Reason("c++", "only Python is rewritten")


class Change(NamedTuple):
    before: str
    after: str
    encoding: str

    def diff(self, name: str) -> str:
        """Unified, as `git apply` and `patch -p1` take it."""
        lines = difflib.unified_diff(lines_of(self.before), lines_of(self.after), f"a/{name}", f"b/{name}")
        return "".join(line if line[-1] in "\r\n" else f"{line}\n\\ No newline at end of file\n" for line in lines)


@dataclass
class Migration:
    changes: dict[str, Change] = field(default_factory=dict)
    """By absolute path."""
    outcomes: list[Outcome] = field(default_factory=list)


def _rewrite_file(file: File, sites: list[Site], exports: Exports) -> tuple[Change, list[Outcome]]:
    data = read_bytes(file.path)
    text, encoding = decode(data, python=True)
    if source_digest(data) != file.digest:
        raise UnreadableError("it changed while it was being read")
    if text.encode(encoding) != data:
        raise UnreadableError(f"its bytes would not survive being written back as {encoding}")
    module, outcomes = Module(file.path, text, exports), []
    for site in sites:
        try:
            outcomes.append(module.rewrite(site))
        except Declined as declined:
            outcomes.append(Outcome(site, declined.reasons))
    after = module.text()
    try:
        parse(unix_lines(after))
    except UnreadableError as error:
        raise UnreadableError(f"the rewritten file would not parse ({error})") from None
    return Change(text, after, encoding), outcomes


def plan(audit: Audit) -> Migration:
    """What to rewrite, given an audit against `TARGET`. Nothing is written."""
    migration = Migration()
    candidates: dict[str, list[Site]] = {}
    for site in audit.sites:
        if site.finding and site.file and not site.file.is_python and site.entry.replacement and not site.excused:
            migration.outcomes.append(Outcome(site, (_CPP,), cpp_advice(site.entry)))
            continue
        try:
            check_site(site)
            candidates.setdefault(site.path, []).append(site)
        except Declined as declined:
            migration.outcomes.append(Outcome(site, declined.reasons))
    exports = Exports(audit.scan.paths)
    for path, sites in candidates.items():
        try:
            change, outcomes = _rewrite_file(audit.scan.files[path], sites, exports)
        except (UnreadableError, RecursionError) as error:
            migration.outcomes += [Outcome(site, (Reason("file", str(error), "rewrite it by hand"),)) for site in sites]
            continue
        migration.outcomes += outcomes
        if change.after != change.before:
            migration.changes[path] = change
    migration.outcomes.sort(key=lambda outcome: (outcome.site.path, outcome.site.line))
    return migration
