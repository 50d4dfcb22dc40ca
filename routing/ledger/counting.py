"""Count calls by site, layout and route: always in memory, and on disk when asked. Needs no torch."""

import atexit
import contextlib
import itertools
import json
import os
import socket
import sys
import threading
import time
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from infinishim.core.call import Call
from infinishim.core.decision import Decision
from infinishim.core.specs import TensorSpec
from infinishim.routing.ledger.records import Record, figures_line, header_line, record_line

VARIABLE = "INFINISHIM_LEDGER"
_RUN_VARIABLE = "_INFINISHIM_RUN"

SIZED_LAYOUTS = 48
"""A site's first records tell sizes apart, to the next power of two."""
LAYOUTS = 96
"""Its later ones ignore sizes. Past this many, one `mixed` record per route takes the rest."""
SITES = 10_000
"""Sites beyond these, which only generated code has, are counted as one."""


def _layout(value: Any, sized: bool) -> Hashable:
    """An argument without the sizes that change from step to step: rows, table widths and length bounds."""

    def rough(size: int) -> int:
        return (size - 1).bit_length() + 1 if sized and size > 0 else min(size, 1)

    if not isinstance(value, TensorSpec):
        return rough(value) if type(value) is int else value
    varying = value.ndim if "int" in value.dtype else 1
    return (
        *map(rough, value.shape[:varying]), value.shape[varying:], value.strides[varying:], value.dtype,
        value.device, value.is_contiguous, value.last_is_dense, varying == 1 and value.is_aligned,
    )  # fmt: skip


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
        self.record.figures = type(self.record.figures)()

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
        self._file: int | None = None
        self.path: str | None = None
        """This process's file, once it has written one."""

    def tally(self, path: str, line: int, call: Call, decision: Decision) -> Tally:
        """The tally that such a call from such a site counts on."""
        route = (decision.provider, decision.upstream, *(reason.code for reason in decision.reasons))
        with self.lock:
            if len(self._sites) >= SITES and (path, line, call.operator) not in self._sites:
                path, line = "<other sites>", 0
            tallies = self._sites.setdefault((path, line, call.operator), {})
            for sized, limit in ((True, SIZED_LAYOUTS), (False, LAYOUTS), (None, sys.maxsize)):
                layout = () if sized is None else tuple([_layout(value, sized) for value in call.values])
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

    def checkpoint(self, tally: Tally) -> None:
        """Write a tally. That happens at its first call and each time it doubles, so a kill loses under half."""
        with self.lock:
            record = tally.snapshot()
            tally.due = 2 * record.figures.calls + tally.uncounted
            if self._folder is None or not (record.figures.calls or tally.written):
                return
            figures = figures_line(tally.number, record.figures)
            if figures != tally.written:
                self._append(figures if tally.written else record_line(tally.number, record))
                tally.written = figures

    def flush(self) -> None:
        for tally in self.tallies():
            self.checkpoint(tally)

    def record_into(self, folder: str | os.PathLike[str]) -> str:
        """As `recording`, until exit. Returns how the names of this run's files begin, its children's included."""
        self._switch(os.path.abspath(folder), os.path.abspath(folder))
        os.environ[_RUN_VARIABLE] = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
        return os.environ[_RUN_VARIABLE]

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
            if variable is None:
                os.environ.pop(VARIABLE, None)
            else:
                os.environ[VARIABLE] = variable

    def _restart(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None
        for tally in self.tallies():
            tally.restart()

    def _after_fork(self) -> None:
        """The child leaves the parent's counts and file to the parent."""
        self.lock = threading.RLock()
        self._restart()

    def _append(self, line: dict[str, Any]) -> None:
        try:
            lines = [line]
            if self._file is None:
                self._file = self._open()
                lines.insert(0, header_line(socket.gethostname(), os.getcwd()))
            data = "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in lines).encode()
            while data:
                data = data[os.write(self._file, data) :]
        except OSError as error:
            message = f"infinishim cannot write its ledger in {self._folder} ({error}); counting in memory only"
            self._folder = None
            try:
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            except RuntimeWarning:  # a filter made it an error, and a ledger must never stop inference
                print(message, file=sys.stderr)

    def _open(self) -> int:
        from multiprocessing.util import Finalize

        folder = str(self._folder)
        os.makedirs(folder, exist_ok=True)
        Finalize(None, self.flush, exitpriority=0)  # multiprocessing's forked workers skip `atexit`
        parts = os.environ.get(_RUN_VARIABLE), socket.gethostname(), str(os.getpid()), os.urandom(3).hex()
        self.path = os.path.join(folder, "-".join(filter(None, parts)) + ".jsonl")
        return os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)


LEDGER = Ledger()
atexit.register(LEDGER.flush)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=LEDGER._after_fork)
