"""Turn the recorder's counts into ledger records."""

import functools
import os
import socket
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from infinishim.core.decision import Decision
from infinishim.recorder import binaries
from infinishim.recorder.binaries import Linkage, Place
from infinishim.recorder.raw import SUFFIX, Journal, Tally, read_journal
from infinishim.routing.ledger.records import (
    EDITED,
    NATIVE,
    Figures,
    Reading,
    Record,
    digest_of_file,
    encoded,
    header_line,
    read_ledgers,
    record_line,
)

_NOT_ROUTED = Decision("legacy", None, {"canonical": (NATIVE,)})
_NOTHING_WATCHED = (
    "no C++ call could be recorded: the program loaded no shared library with a legacy function that the recorder "
    "knows. It cannot see into a static link"
)
_SYMBOLS_SHOWN = 3


def _modified(path: str) -> int:
    return os.stat(path).st_mtime_ns if os.path.exists(path) else 0


class _Translator:
    """Asks about each binary once, however many processes loaded it."""

    def __init__(self, journals: Sequence[Journal]) -> None:
        self._offsets: dict[tuple[str, int], set[int]] = defaultdict(set)
        for journal in journals:
            for tally in journal.tallies:
                self._offsets[tally.binary, tally.built].add(tally.offset)
        self._places = functools.cache(self._find_places)
        self._library = functools.cache(self._inspect)
        self._digest = functools.cache(digest_of_file)

    def _find_places(self, binary: str, built: int) -> tuple[dict[int, Place], str]:
        """The places, and a notice if some have no line."""
        offsets = sorted(self._offsets[binary, built])
        try:
            if _modified(binary) != built:
                raise OSError("it has changed since it ran")
            places = binaries.places(binary, offsets)
        except OSError as error:
            return {offset: Place(f"{offset:#x}") for offset in offsets}, f"{binary} gives no source lines: {error}"
        has_lines = all(place.line for place in places.values())
        return (
            places,
            "" if has_lines else f"{binary} has no line for some calls; needs -g, and no stripping",
        )

    def _inspect(self, library: str) -> tuple[Linkage, str]:
        try:
            linkage = binaries.legacy_symbols(library)
        except OSError as error:
            return Linkage(), f"{library} may have legacy functions that the recorder does not know: {error}"
        more = len(linkage.unknown) - _SYMBOLS_SHOWN
        names = "; ".join(linkage.unknown[:_SYMBOLS_SHOWN]) + (f"; and {more} more" if more > 0 else "")
        notice = f"{library} has legacy functions that the recorder does not know, so their calls are missing: {names}"
        return linkage, notice if linkage.unknown else ""

    def watched_any(self, journal: Journal) -> bool:
        return bool(journal.tallies) or any(self._library(library)[0].defined for library in journal.libraries)

    def _looked_up(self, journal: Journal) -> list[str]:
        """A C API that is loaded with nothing linked to it is called by address, past the recorder."""
        linkages = {library: self._library(library)[0] for library in journal.libraries}
        if journal.tallies or any(linkage.imported for linkage in linkages.values()):
            return []
        return [
            f"nothing links to the legacy functions of {library}; calls through dlsym or ctypes are not recorded"
            for library, linkage in linkages.items()
            if "Launch" in linkage.defined
        ]

    def _record(self, tally: Tally, root: str, is_running: bool) -> Record:
        place = self._places(tally.binary, tally.built)[0][tally.offset]
        path, source = tally.binary, ""
        if place.line:
            path = os.path.normpath(os.path.join(root, place.path))
            source = EDITED if _modified(path) > tally.built else self._digest(path)
        figures = Figures(tally.calls, at_least=is_running)
        return Record(
            path, place.line, tally.call, _NOT_ROUTED, tally.mixed, figures, root, source, place.symbol, tally.nested
        )

    def reading(self, journal: Journal, is_running: bool) -> Reading:
        tallies = [tally for tally in journal.tallies if tally.calls]
        notices = [
            *journal.notices,
            *self._looked_up(journal),
            *(self._library(library)[1] for library in journal.libraries),
            *(self._places(tally.binary, tally.built)[1] for tally in tallies),
        ]
        records = [self._record(tally, journal.root, is_running) for tally in tallies]
        return Reading(records, list(filter(None, dict.fromkeys(notices))))


def _journals(paths: Iterable[Path]) -> list[Journal]:
    """Those that no ledger has taken the place of."""
    pending = [path for path in sorted(paths) if path.is_file() and not path.with_suffix(".jsonl").exists()]
    return list(filter(None, map(read_journal, pending)))


def _is_running(journal: Journal) -> bool:
    return f"-{socket.gethostname()}-" in journal.path.name and os.path.exists(f"/proc/{journal.pid}/cwd")


def _write(path: Path, root: str, reading: Reading) -> None:
    header = header_line(socket.gethostname(), root, reading.notices)
    partial = path.with_suffix(".partial")
    try:
        partial.write_bytes(encoded([header, *(record_line(*each) for each in enumerate(reading.records))]))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def finish(folder: Path, run_name: str) -> Reading:
    """Replace the counts of a run's ended processes with ledgers, which need no binary. Returns all that it counted."""
    pattern = f"{run_name}-*{SUFFIX}"
    running = {journal.path for journal in _journals(folder.glob(pattern)) if _is_running(journal)}
    journals = _journals(folder.glob(pattern))  # again, for the last calls of one that has only just ended
    translator = _Translator(journals)
    whole = Reading([], [])

    def keep(path: Path, root: str, reading: Reading) -> bool:
        try:
            _write(path, root, reading)
        except OSError as error:
            whole.notices.append(f"{path} cannot be written: {error.strerror}")
            return False
        return True

    for journal in journals:
        is_running = journal.path in running or _is_running(journal)
        reading = translator.reading(journal, is_running)
        whole.records.extend(reading.records)
        whole.notices.extend(reading.notices)
        if not is_running and (not any(reading) or keep(journal.path.with_suffix(".jsonl"), journal.root, reading)):
            journal.path.unlink()
    if not any(map(translator.watched_any, journals)):
        whole.notices.append(_NOTHING_WATCHED)
        keep(folder / f"{run_name}.jsonl", "", Reading([], [f"in run {run_name}, {_NOTHING_WATCHED}"]))
    return whole


def read_with_native(*places: str | os.PathLike[str]) -> Reading:
    """As `read_ledgers`, with what a `run --native` that was killed, or still runs, has counted in these folders."""
    whole = read_ledgers(*places)
    journals = _journals({path.resolve() for place in places for path in Path(place).rglob(f"*{SUFFIX}")})
    translator = _Translator(journals)
    for journal in journals:
        reading = translator.reading(journal, _is_running(journal))
        whole.records.extend(reading.records)
        whole.notices.extend(reading.notices)
    return whole
