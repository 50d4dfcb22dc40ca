"""Join the scan's sites with the ledger's records, and judge them against a target."""

import functools
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from infinishim.audit.chain import follow, is_harmless
from infinishim.audit.evidence import is_legacy, total
from infinishim.audit.locate import Locator, inside
from infinishim.audit.model import Audit, Site, relative
from infinishim.audit.scan import Scan
from infinishim.audit.scan.cpp import CppFindings
from infinishim.audit.scan.cpp_tree import CppTree, Place
from infinishim.audit.scan.excuses import excused_lines
from infinishim.audit.symbols import Symbols
from infinishim.audit.text import count
from infinishim.core.call import Call
from infinishim.core.decision import Decision
from infinishim.core.reasons import Reason
from infinishim.routing.catalogue import CATALOGUE, platform_named
from infinishim.routing.ledger.records import Reading, Record

_SHOWN = 5
"""Of one file's untraced uses."""

TOO_MANY_LAYOUTS = Reason(
    "too-many-layouts",
    "the site had more layouts than the ledger lists; needs each one listed",
    "record shorter runs, each in a process of its own",
)


def _refusal(reason: Reason) -> Decision:
    return Decision("legacy", None, {"canonical": (reason,)})


def _on_target(records: Sequence[Record], target: str, finite_cache: bool) -> list[Record]:
    """The records, with the decisions that `target` would make. Only this needs torch."""
    from infinishim.canonical.targets import target_named
    from infinishim.routing.explaining import replay

    @functools.cache
    def decide(call: Call) -> Decision:
        try:
            return replay(call, target, finite_cache=finite_cache)
        except (ValueError, ArithmeticError, LookupError, TypeError) as error:
            message = f"this release cannot replay the recorded call ({error}); needs a new record"
            return _refusal(Reason("unreplayable", message, "run the program again"))

    def judged(record: Record) -> Record:
        decision = decide(record.call)
        proves_nothing = record.mixed and decision.route == "canonical"
        return replace(record, decision=_refusal(TOO_MANY_LAYOUTS) if proves_nothing else decision)

    target_named(target)
    return [judged(record) for record in records]


def _by_line(sites: Sequence[Site]) -> dict[tuple[str, int], Site]:
    """For an operator and a line, the innermost call of it that spans the line."""
    found: dict[tuple[str, int], Site] = {}
    backwards = sites[::-1]  # so that the first on a line wins
    for site in sorted(backwards, key=lambda site: (site.use != "reference", site.line)):
        for lines in (range(site.line, site.finding.last_line + 1), *site.finding.also_at) if site.finding else ():
            found |= {(site.entry.qualified, line): site for line in lines}
    return found


class _Join:
    def __init__(self, scan: Scan) -> None:
        self.scan = scan
        self.notices: list[str] = []
        self._in_source = {
            path: [Site(path, each.line, each.entry, each, file, excused=each.excused) for each in file.findings.sites]
            for path, file in scan.files.items()
        }
        self._at_run_time: dict[tuple[str, int, str, str], Site] = {}
        self._excused_lines = functools.cache(excused_lines)

    def sites(self) -> list[Site]:
        sites = [site for sites in self._in_source.values() for site in sites]
        return sorted([*sites, *self._at_run_time.values()], key=lambda site: (site.path, site.line))

    def add(self, records: Sequence[Record]) -> None:
        locator = Locator(self.scan)
        symbols = Symbols(site for sites in self._in_source.values() for site in sites)
        versions = defaultdict(list)
        for record in records:
            if record.symbol and not record.line:
                self._add_by_symbol(record, symbols.sites_of(record))
            elif path := locator.locate(record.path, record.root, record.source):
                versions[path, record.source].append(record)
            else:
                self._add_unscanned(record)
        outdated: dict[str, list[Record]] = defaultdict(list)
        for (path, source), group in versions.items():
            by_line = _by_line(self._in_source.get(path, ()))
            sites = [by_line.get((record.call.operator, record.line)) for record in group]
            if source not in ("", locator.digest(path)) and not all(sites):
                outdated[path] += group
                continue
            for record, site in zip(group, sites, strict=True):
                (site or self._run_time_site(path, record)).records.append(record)
        for path, group in sorted(outdated.items()):
            self.notices.append(
                f"{relative(path, self.scan.walk.root)} has changed, so {count(total(group).calls, 'call')} "
                "recorded at its old lines went uncounted; run it again to record the new ones"
            )

    def _add_by_symbol(self, record: Record, sites: Sequence[Site]) -> None:
        if len(sites) == 1:
            sites[0].records.append(record)
        elif sites:  # it is not known which of them made the call, so each must fit it
            for site in sites:
                site.borrowed.append(record)
        else:
            self._add_unscanned(record)

    def _add_unscanned(self, record: Record) -> None:
        walk, path = self.scan.walk, record.path
        if not os.path.exists(path) and (parts := inside(path, record.root)):
            path = "/".join(parts)  # so that the checkouts of several hosts count as one
        if not walk.is_excluded(os.path.join(walk.root, path)):
            self._run_time_site(path, record).records.append(record)

    def _run_time_site(self, path: str, record: Record) -> Site:
        site = Site(path, record.line, CATALOGUE[record.call.operator], file=self.scan.files.get(path))
        site.excused = record.line > 0 and record.line in self._excused_lines(path)
        site.symbol = "" if record.line else record.symbol
        return self._at_run_time.setdefault((path, record.line, site.symbol, record.call.operator), site)


def _scan_notices(scan: Scan) -> list[str]:
    root = scan.walk.root
    notices = [f"{relative(path, root)} is {what}; skipped" for path, what in sorted(scan.walk.skipped.items())]
    if absent := sorted({relative(path, root) for path in scan.walk.absent}):
        notices.append(f"{count(len(absent), 'submodule')} not checked out, so not scanned: {', '.join(absent)}")
    notices += [f"{relative(path, root)} {why}; not counted" for path, why in sorted(scan.unscanned.items())]
    for path, file in scan.files.items():
        untraced = file.findings.untraced
        notices += [f"{relative(path, root)}:{line}: {why}; not counted" for line, why in untraced[:_SHOWN]]
        if rest := untraced[_SHOWN:]:
            notices.append(f"{relative(path, root)} has {len(rest)} more such, from line {rest[0].line}; not counted")
    return notices if scan.paths else [*notices, "no Python or C++ file was found"]


def _cpp_doubts(scan: Scan) -> list[Place]:
    places = CppTree(scan).alias_uses()
    for path, file in scan.files.items():
        if isinstance(file.findings, CppFindings):
            places += [Place(path, *doubt) for doubt in file.findings.doubts]
    return sorted(places)


def _ledger_notices(reading: Reading) -> list[str]:
    notices = list(reading.notices)
    if not reading.records:
        notices.append("the ledger holds no calls")
    for record in reading.records:
        if record.call.operator not in CATALOGUE:
            notices.append(f"the ledger names {record.call.operator}, which this release does not know; skipped")
        elif record.figures.mismatches and not is_legacy(record):
            notices.append(
                f"{record.path}:{record.line}: {record.call.operator} failed verification in "
                f"{count(record.figures.mismatches, 'call')}, with a worst error of {record.figures.worst_error:.2g}"
            )
    return list(dict.fromkeys(notices))


def join(
    scan: Scan,
    reading: Reading | None = None,
    target: str | None = None,
    finite_cache: bool = False,
    platform: str | None = None,
) -> Audit:
    platform = None if platform is None else platform_named(platform)
    records = list(filter(is_legacy, reading.records)) if reading else []
    joined = _Join(scan)
    joined.add(records if target is None else _on_target(records, target, finite_cache))
    doubts = _cpp_doubts(scan)
    notices = _scan_notices(scan)
    notices += [f"{relative(path, scan.walk.root)}:{line}: {what}; not counted" for path, line, what in doubts]
    notices += [*(_ledger_notices(reading) if reading else ()), *joined.notices]
    if target is not None and reading is None:
        notices.append(f"there are no calls to replay on {target}; pass --ledger")
    sites = joined.sites()
    for site in sites:
        site.platform = platform
    backings = follow(scan, sites)
    mentions = [each.text for file in scan.files.values() for each in file.findings.untraced]
    mentions += [*(each.text for each in doubts), *scan.unscanned.values()]
    unsure = sum(not is_harmless(text, backings) for text in mentions) + len(scan.walk.doubtful)
    return Audit(scan, sites, notices, reading is not None, target, platform, unsure, backings)
