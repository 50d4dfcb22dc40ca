"""The sites that a team has accepted for now, so that CI can refuse new ones.

A site is known by its file, operator and arguments, never by its line.
"""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple, get_args

from infinishim.audit.model import Audit, Site, relative
from infinishim.audit.scan.findings import LEGACY, Use
from infinishim.audit.scan.walk import work_tree

FORMAT = "infinishim-baseline"
VERSION = 1

_USES = (*get_args(Use), "run-time")
_KINDS = {entry.name: entry.kind for entry in LEGACY}


class Key(NamedTuple):
    path: str
    operator: str
    use: str
    arguments: str


class Baseline(NamedTuple):
    sites: Counter[Key]
    unreadable: frozenset[str]


class Comparison(NamedTuple):
    new: list[Site]
    stale: list[tuple[Key, int]]
    """Entries that are in the source no more, or less often, and by how many."""
    unreadable: list[str]
    """Files that may hide a new site, and that the baseline does not list."""

    @property
    def failed(self) -> bool:
        return bool(self.new or self.unreadable)


def key_of(site: Site, anchor: str) -> Key:
    arguments = site.finding.arguments if site.finding else site.symbol
    return Key(relative(site.path, anchor), site.entry.name, site.use, arguments)


def _keys(audit: Audit, anchor: str) -> Counter[Key]:
    return Counter(key_of(site, anchor) for site in audit.sites if not site.excused)


def _anchor_of(baseline: Baseline, audit: Audit) -> str:
    """The folder at which the baseline's paths start. It was written for some roots, which need not be today's."""
    folders = {path if os.path.isdir(path) else os.path.dirname(path) for path in audit.scan.walk.paths}
    inner = {work_tree(folder) for folder in {os.path.dirname(path) for path in audit.scan.files}}
    tops = {work_tree(folder) or folder for folder in folders} | set(filter(None, inner))
    candidates = {audit.anchor, *tops, *(str(parent) for top in tops for parent in Path(top).parents)}
    paths = {path for path in (*(key.path for key in baseline.sites), *baseline.unreadable) if not os.path.isabs(path)}

    def fit(anchor: str) -> tuple[int, int, int, bool]:
        listed = (_keys(audit, anchor) & baseline.sites).total()
        present = sum(os.path.exists(os.path.join(anchor, path)) for path in paths)
        holds_a_root = sum(os.path.join(anchor, path.partition("/")[0]) in tops for path in paths)
        return listed, present, holds_a_root, anchor == audit.anchor

    return max(sorted(candidates, reverse=True), key=fit)


def _absolute(path: str, anchor: str) -> str:
    return os.path.normpath(os.path.join(anchor, path))


def _listed(items: list[Any]) -> str:
    return "[" + ",".join(f"\n    {json.dumps(item)}" for item in items) + ("\n  ]" if items else "]")


def dump(audit: Audit, renewed: Baseline | None = None, kind: str | None = None) -> str:
    """Sorted, and one site to a line, so that it diffs cleanly.

    Of the baseline that it renews, it keeps what lies outside the scanned paths or is of another kind.
    """
    renewed = renewed or Baseline(Counter(), frozenset())
    old = _anchor_of(renewed, audit)
    anchor = os.path.commonpath([old, audit.anchor])

    def is_outside(path: str) -> bool:
        return not any(Path(_absolute(path, old)).is_relative_to(given) for given in audit.scan.walk.paths)

    def moved(path: str) -> str:
        return relative(_absolute(path, old), anchor)

    counts = _keys(audit.only(kind), anchor)
    for key, count in renewed.sites.items():
        if (is_outside(key.path) and key.use != "run-time") or kind not in (None, _KINDS.get(key.operator)):
            counts[key._replace(path=moved(key.path))] = count
    unreadable = {relative(path, anchor) for path in audit.scan.unreadable}
    unreadable.update(map(moved, filter(is_outside, renewed.unreadable)))
    sites = [{**key._asdict(), "count": count} for key, count in sorted(counts.items())]
    return (
        f'{{\n  "format": "{FORMAT}",\n  "version": {VERSION},\n'
        f'  "sites": {_listed(sites)},\n  "unreadable": {_listed(sorted(unreadable))}\n}}\n'
    )


def _entry(item: Any) -> tuple[Key, int]:
    is_whole = isinstance(item, dict) and all(isinstance(item.get(name), str) for name in Key._fields)
    if not is_whole or type(item.get("count")) is not int or item["count"] < 1:
        raise ValueError(f"a site is {json.dumps(item)[:200]}; needs {', '.join(Key._fields)} and a count of 1 or more")
    if item["use"] not in _USES:
        raise ValueError(f"a site's use is {item['use']!r}; needs one of {', '.join(_USES)}")
    return Key(*(item[name] for name in Key._fields)), item["count"]


def _parse(data: Any) -> Baseline:
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError("it is not a baseline; needs a file that --write-baseline wrote")
    if data.get("version") != VERSION:
        raise ValueError(f"its version is {data.get('version')!r}; this release reads {VERSION}")
    sites, unreadable = data.get("sites"), data.get("unreadable", [])
    if not isinstance(sites, list) or not isinstance(unreadable, list) or not all(type(x) is str for x in unreadable):
        raise ValueError('it needs a list of "sites", and a list of paths as "unreadable"')
    counts: Counter[Key] = Counter()
    for key, count in map(_entry, sites):
        counts[key] += count
    return Baseline(counts, frozenset(unreadable))


def load(path: str | os.PathLike[str]) -> Baseline:
    try:
        return _parse(json.loads(Path(path).read_bytes()))
    except OSError as error:
        raise ValueError(f"baseline {path} cannot be read: {error.strerror}; --write-baseline makes one") from None
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"baseline {path} is not JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"baseline {path}: {error}") from None


def is_baseline(path: Path) -> bool:
    try:
        return path.is_file() and bool(load(path))
    except ValueError:
        return False


def compare(audit: Audit, baseline: Baseline, kind: str | None = None) -> Comparison:
    """Also sets `is_new` on the audit's sites. Of identical calls in a file, the last ones count as new."""
    anchor, left = _anchor_of(baseline, audit), baseline.sites.copy()
    audit = audit.only(kind)
    for site in audit.sites:
        if not site.excused:
            key = key_of(site, anchor)
            left[key] -= 1
            site.is_new = left[key] < 0 and not site.is_settled
    if all(key.use != "run-time" for key in baseline.sites):
        # Without a ledger, a baseline can list only where an operator is handed on, and not where it is then called.
        handed_on = {site.entry for site in audit.sites if site.use in ("class", "reference") and not site.is_new}
        for site in audit.sites:
            if site.use == "run-time" and site.entry in handed_on:
                site.is_new = False

    def was_looked_for(key: Key) -> bool:
        path = _absolute(key.path, anchor)
        is_readable = audit.scan.walk.covers(path) and path not in audit.scan.unreadable
        return is_readable and kind in (None, _KINDS.get(key.operator)) and (audit.has_ledger or key.use != "run-time")

    return Comparison(
        [site for site in audit.sites if site.is_new],
        [(key, count) for key, count in sorted(left.items()) if count > 0 and was_looked_for(key)],
        sorted({relative(path, anchor) for path in audit.scan.unreadable} - baseline.unreadable),
    )
