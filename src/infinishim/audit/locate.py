"""Tell which scanned file a ledger record speaks of, though it ran in another checkout or on another host."""

import functools
import itertools
import os
import re
from collections import defaultdict

from infinishim.audit.scan import Scan
from infinishim.routing.ledger.records import digest_of_file


def _parts(path: str) -> list[str]:
    return [part for part in re.split(r"[/\\]", path) if part]


def _shared_tail(first: list[str], second: list[str]) -> int:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def inside(path: str, root: str) -> list[str] | None:
    """The parts of `path` below `root`, if it lies there."""
    parts, above = _parts(path), _parts(root)
    return parts[len(above) :] if root and parts[: len(above)] == above else None


class Locator:
    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        self._named = defaultdict(list)
        for path in scan.paths:
            self._named[os.path.basename(path)].append(path)
        self.digest = functools.cache(self._digest)
        self.locate = functools.cache(self._locate)

    def _digest(self, path: str) -> str:
        return self._scan.files[path].digest if path in self._scan.files else digest_of_file(path)

    def _locate(self, path: str, root: str, source: str) -> str | None:
        """The scanned file for a record's path, working directory and digest; None unless one alone is best."""
        parts = _parts(path)
        candidates = self._named.get(parts[-1], []) if parts else []
        if path in candidates:
            return path
        if os.path.exists(path):
            real = os.path.realpath(path)
            same = [candidate for candidate in candidates if os.path.realpath(candidate) == real]
            if same or inside(path, self._scan.walk.root):  # then it is that file, or one that the scan left out
                return same[0] if same else None
            if source and source == self.digest(path):  # the file that ran is here, so only its copies will do
                candidates = [candidate for candidate in candidates if self.digest(candidate) == source]
        ranked = defaultdict(list)
        for candidate in candidates:
            tail = _shared_tail(parts, _parts(candidate))
            is_same = bool(source) and source == self.digest(candidate)
            in_root, in_scan = inside(path, root), inside(candidate, self._scan.walk.root) or []
            # With other contents, it must stand at the same place in both projects, or it may be a namesake.
            is_in_place = (in_root is not None and tail >= len(in_root) > 0) or (
                tail >= len(in_scan) and (not source or tail > 1)
            )
            if is_same or is_in_place:
                ranked[tail if is_in_place else 0, is_same, tail].append(candidate)
        best = ranked[max(ranked)] if ranked else []
        return best[0] if len(best) == 1 else None
