"""Follow InfiniCore's entry points to the deprecated calls behind them, across the scanned trees."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from infinishim.audit.model import Backing, Site
from infinishim.audit.scan import Scan
from infinishim.audit.scan.cpp import WORDS, CppFinding, CppFindings
from infinishim.audit.scan.findings import LEGACY
from infinishim.audit.scan.languages import CPP
from infinishim.routing.catalogue import Entry
from infinishim.routing.ledger.records import Record

_ENTRY_POINTS = {entry.name: entry for entry in LEGACY if entry.kind == "entry-point"}
_NAMED = WORDS | {entry.name: entry for entry in LEGACY}
_ADAPTER = re.compile(r"(\w+)_infiniops\.\w+")


def _adapted(path: str) -> Entry | None:
    """The entry point that a file is named as the adapter of."""
    match = _ADAPTER.fullmatch(os.path.basename(path))
    return _ENTRY_POINTS.get(match[1]) if match and path.lower().endswith(CPP) else None


def served(site: Site) -> frozenset[Entry]:
    """The entry points that end in this site, if it is a deprecated call."""
    if site.entry.kind != "deprecated":
        return frozenset()
    finding, findings = site.finding, site.file.findings if site.file else None
    if not isinstance(finding, CppFinding) or not isinstance(findings, CppFindings):
        return frozenset(filter(None, [_adapted(site.path)]))
    if own := finding.serves or _adapted(site.path):
        return frozenset({own})
    twins = {entry for entry in _ENTRY_POINTS.values() if entry.twin == site.entry}
    if findings.implements:
        return frozenset(twins & findings.implements or findings.implements)
    return frozenset(twins if finding.function[:1] == ("infinicore",) else ())  # a helper that adapters share


def _was_read_whole(folder: str, read: set[str]) -> bool:
    sources = (os.path.join(inner, name) for inner, _, names in os.walk(folder) for name in names)
    return all(path in read for path in sources if path.lower().endswith(CPP))


def _in_view(scan: Scan) -> Iterator[Entry]:
    """The entry points whose adapter was read, or whose definition was, with all that lies beside it."""
    read = set(scan.paths) - set(scan.unreadable)
    yield from filter(None, map(_adapted, read))
    folders: dict[str, set[Entry]] = defaultdict(set)
    for path, file in scan.files.items():
        if isinstance(file.findings, CppFindings):
            yield from file.findings.implements if file.findings.calls_canonical else ()
            if file.findings.defines:
                folders[os.path.dirname(path)] |= file.findings.defines
    for folder, entries in folders.items():
        yield from entries if _was_read_whole(folder, read) else ()


def follow(scan: Scan, sites: Sequence[Site]) -> dict[Entry, Backing]:
    """Tell each entry point's sites what stands behind it, and judge each deprecated call by its callers' records."""
    found: dict[Entry, Backing] = {entry: "unknown" if entry.twin else "current" for entry in _ENTRY_POINTS.values()}
    found.update((entry, "moved") for entry in _in_view(scan) if entry.twin)
    records: dict[Entry, list[Record]] = defaultdict(list)
    for site in sites:
        records[site.entry] += site.evidence
    for site in sites:
        for entry in served(site):
            found[entry] = "deprecated"
            site.borrowed += records[entry]
    for site in sites:
        site.backing = found.get(site.entry)
    return found


def is_harmless(doubt: str, backings: dict[Entry, Backing]) -> bool:
    """Whether a doubt names nothing but entry points with no deprecated call behind them."""
    named = {_NAMED[word] for word in re.findall(r"\w+", doubt) if word in _NAMED}
    return bool(named) and all(backings.get(entry) in ("moved", "current") for entry in named)
