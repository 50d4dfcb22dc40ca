"""Count calls by site, layout and route: always in memory, and on disk when asked. Needs no torch."""

import atexit
import contextlib
import itertools
import os
import socket
import sys
import threading
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from infinishim.core.call import Call
from infinishim.core.decision import Decision
from infinishim.core.imported import watch_imports
from infinishim.routing.ledger.layouts import LAYOUTS, SIZED_LAYOUTS, layout_of
from infinishim.routing.ledger.records import Record, encoded, figures_line, header_line, record_line
from infinishim.routing.ledger.sources import digest_of_running

VARIABLE = "INFINISHIM_LEDGER"
RUN_VARIABLE = "_INFINISHIM_RUN"
"""Under `infinishim run`: how the names of its files begin."""

SITES = 10_000
"""Sites beyond these, which only generated code has, are counted as one."""


class Tally:
    """A record's live count. The hot path is `if next(tally.counter) >= tally.due: LEDGER.checkpoint(tally)`."""

    __slots__ = ("counter", "due", "number", "record", "tried", "uncounted", "written")

    def __init__(self, number: int, record: Record) -> None:
        self.number, self.record = number, record
        self.restart()

    def restart(self) -> None:
        self.counter = itertools.count(1)  # `next` on it is atomic, so threads need no lock
        self.due = 1
        self.uncounted = 0  # steps of the counter that were no call
        self.tried = False  # by shadow verification
        self.written: dict[str, Any] | None = None
        self.record.figures, self.record.source = type(self.record.figures)(), ""

    @property
    def calls(self) -> int:
        with LEDGER.lock:
            self.uncounted += 1  # a counter is read by stepping it
            return next(self.counter) - self.uncounted

    def snapshot(self) -> Record:
        return replace(self.record, figures=replace(self.record.figures, calls=self.calls))


class Ledger:
    """One process's tallies, and its file."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._sites: dict[tuple[str, int, str], dict[Hashable, Tally]] = {}
        self._numbers = itertools.count()
        self._folder = os.path.abspath(folder) if (folder := os.environ.get(VARIABLE)) else None
        self._root = ""
        self.path: str | None = None
        """This process's file, once it has written one."""
        self._is_ending = False
        if self._folder:
            watch_imports()

    def tally(self, path: str, line: int, call: Call, decision: Decision) -> Tally:
        """The tally that such a call from such a site counts on."""
        route = (decision.provider, decision.upstream, *(reason.code for reason in decision.reasons))
        with self.lock:
            if len(self._sites) >= SITES and (path, line, call.operator) not in self._sites:
                path, line = "<other sites>", 0
            tallies = self._sites.setdefault((path, line, call.operator), {})
            for sized, limit in ((True, SIZED_LAYOUTS), (False, LAYOUTS), (None, sys.maxsize)):
                layout = () if sized is None else layout_of(call, sized)
                key = (route, sized, layout)
                if key in tallies or len(tallies) < limit:
                    break
            if key not in tallies:
                tallies[key] = Tally(next(self._numbers), Record(path, line, call, decision, mixed=sized is None))
            return tallies[key]

    def tallies(self) -> list[Tally]:
        with self.lock:
            return [tally for tallies in self._sites.values() for tally in tallies.values()]

    def records(self) -> list[Record]:
        return [tally.snapshot() for tally in self.tallies() if tally.calls]

    def checkpoint(self, tally: Tally, is_last: bool = False) -> None:
        """Write a tally. That happens at its first call and each time it doubles, so a kill loses under half.

        Such a count says that it is a lower bound. The last one does not, so any call after it is written at once.
        """
        with self.lock:
            record = tally.snapshot()
            calls, is_last = record.figures.calls, is_last or self._is_ending
            tally.due = (calls + 1 if is_last else 2 * calls) + tally.uncounted
            if self._folder is None or not (calls or tally.written):
                return
            record.figures.at_least = not is_last
            figures = figures_line(tally.number, record.figures)
            if not tally.written:
                record.source = tally.record.source = digest_of_running(record.path)
            if figures != tally.written:
                self._append(figures if tally.written else record_line(tally.number, record))
                tally.written = figures

    def flush(self) -> None:
        for tally in self.tallies():
            self.checkpoint(tally, is_last=True)

    def _end(self) -> None:
        """Exit handlers and daemon threads may yet make calls, and nothing would write those later."""
        self._is_ending = True
        self.flush()

    @contextlib.contextmanager
    def recording(self, folder: str | os.PathLike[str]) -> Iterator[None]:
        """Count from zero into a new file in `folder`, as do child processes, until the block ends."""
        before = self._folder, os.environ.get(VARIABLE)
        self._switch(os.path.abspath(folder), os.path.abspath(folder))
        try:
            yield
        finally:
            self._switch(*before)

    def _switch(self, folder: str | None, variable: str | None) -> None:
        with self.lock:
            self.flush()
            self._restart()
            self._folder = folder
            if folder:
                watch_imports()
            if variable is None:
                os.environ.pop(VARIABLE, None)
            else:
                os.environ[VARIABLE] = variable

    def _restart(self) -> None:
        self.path = None
        for tally in self.tallies():
            tally.restart()

    def _after_fork(self) -> None:
        """The child leaves the parent's counts and file to the parent."""
        self.lock, self._is_ending = threading.RLock(), False
        self._restart()

    def lines(self) -> list[dict[str, Any]]:
        """A whole ledger of the counts so far."""
        with self.lock:
            snapshots = [(tally.number, tally.snapshot()) for tally in self.tallies() if tally.calls]
        return [header_line(socket.gethostname(), self._root), *(record_line(*each) for each in snapshots)]

    def _append(self, line: dict[str, Any]) -> None:
        """No descriptor is kept: a program that closed it would be given its number for a file of its own."""
        try:
            if self.path is not None and os.path.exists(self.path):
                _write(self.path, os.O_APPEND, [line])
            else:  # the first line, or the folder was emptied
                self._begin_file(line)
        except OSError as error:
            message = f"infinishim cannot write its ledger in {self._folder} ({error}); counting in memory only"
            self._folder = None
            try:
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            except RuntimeWarning:  # a filter made it an error, and a ledger must never stop inference
                print(message, file=sys.stderr)

    def _begin_file(self, line: dict[str, Any]) -> None:
        from multiprocessing.util import Finalize

        folder = str(self._folder)
        os.makedirs(folder, exist_ok=True)
        Finalize(None, self._end, exitpriority=0)  # multiprocessing's forked workers skip `atexit`
        with contextlib.suppress(FileNotFoundError):
            self._root = os.getcwd()
        parts = os.environ.get(RUN_VARIABLE), socket.gethostname(), str(os.getpid()), os.urandom(3).hex()
        self.path = os.path.join(folder, "-".join(filter(None, parts)) + ".jsonl")
        lost = [record_line(tally.number, tally.record) | tally.written for tally in self.tallies() if tally.written]
        _write(self.path, os.O_CREAT | os.O_EXCL, [header_line(socket.gethostname(), self._root), *lost, line])


def _write(path: str, flags: int, lines: list[dict[str, Any]]) -> None:
    data, file = encoded(lines), os.open(path, os.O_WRONLY | flags, 0o666)
    try:
        while data:
            data = data[os.write(file, data) :]
    finally:
        os.close(file)


LEDGER = Ledger()
atexit.register(LEDGER._end)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=LEDGER._after_fork)
