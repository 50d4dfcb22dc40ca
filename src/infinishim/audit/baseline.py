"""The sites that a team has accepted for now, so that CI can refuse new ones.

A site is known by its file, operator and arguments, never by its line.
"""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple, get_args

from infinishim.audit.model import Audit, Site, relative
from infinishim.audit.scan.findings import Use

FORMAT = "infinishim-baseline"
VERSION = 1

_USES = (*get_args(Use), "run-time")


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


def key_of(site: Site, audit: Audit) -> Key:
    arguments = site.finding.arguments if site.finding else ""
    return Key(relative(site.path, audit.anchor), site.entry.name, site.use, arguments)


def _unreadable(audit: Audit) -> list[str]:
    return [relative(path, audit.anchor) for path, _ in audit.unreadable]


def _listed(items: list[Any]) -> str:
    return "[" + ",".join(f"\n    {json.dumps(item)}" for item in items) + ("\n  ]" if items else "]")


def dump(audit: Audit) -> str:
    """Sorted, and one site to a line, so that it diffs cleanly."""
    counts = Counter(key_of(site, audit) for site in audit.sites if not site.excused)
    sites = [{**key._asdict(), "count": count} for key, count in sorted(counts.items())]
    return (
        f'{{\n  "format": "{FORMAT}",\n  "version": {VERSION},\n'
        f'  "sites": {_listed(sites)},\n  "unreadable": {_listed(_unreadable(audit))}\n}}\n'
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


def compare(audit: Audit, baseline: Baseline) -> Comparison:
    """Also sets `is_new` on the audit's sites. Of identical calls in a file, the last ones count as new."""
    left = baseline.sites.copy()
    for site in audit.sites:
        if not site.excused:
            key = key_of(site, audit)
            left[key] -= 1
            site.is_new = left[key] < 0
    if all(key.use != "run-time" for key in baseline.sites):
        # Without a ledger, a baseline can list only where an operator is handed on, and not where it is then called.
        handed_on = {site.entry for site in audit.sites if site.use in ("class", "reference") and not site.is_new}
        for site in audit.sites:
            if site.use == "run-time" and site.entry in handed_on:
                site.is_new = False

    def was_looked_for(key: Key) -> bool:
        path = os.path.normpath(os.path.join(audit.anchor, key.path))
        is_readable = audit.scan.walk.covers(path) and path not in audit.scan.unreadable
        return is_readable and (audit.has_ledger or key.use != "run-time")

    return Comparison(
        [site for site in audit.sites if site.is_new],
        [(key, count) for key, count in sorted(left.items()) if count > 0 and was_looked_for(key)],
        [path for path in _unreadable(audit) if path not in baseline.unreadable],
    )
