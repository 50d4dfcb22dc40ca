"""What `pytest --infinishim` does. Under xdist each worker writes a ledger, and the controller reads them all."""

import contextlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import pytest

from infinishim.audit import baseline as baselines
from infinishim.audit.evidence import is_legacy, was_forced
from infinishim.audit.join import join
from infinishim.audit.scan import scan
from infinishim.audit.summary import print_summary
from infinishim.audit.text import Printer, from_here
from infinishim.routing.ledger.counting import LEDGER
from infinishim.routing.ledger.records import Reading, read_ledgers

TESTS_PER_RECORD = 20

_FOLDER = "infinishim_folder"


class Session:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._worker: dict[str, Any] | None = getattr(config, "workerinput", None)
        self._reading = Reading([], [])
        self._failures: list[tuple[str, list[str]]] = []
        self._start = config.invocation_params.dir
        self._baseline = self._load_baseline()
        self._folder = self._worker[_FOLDER] if self._worker else self._make_folder()
        self._recording = contextlib.ExitStack()
        self._recording.enter_context(LEDGER.recording(self._folder))
        config.add_cleanup(self._recording.close)

    def _load_baseline(self) -> baselines.Baseline | None:
        path = self._config.option.infinishim_baseline
        try:
            return baselines.load(self._start / path) if path and not self._worker else None
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None

    def _make_folder(self) -> str:
        """One of this run's own, so that the summary counts no earlier run."""
        kept = self._config.option.infinishim_ledger
        try:
            if kept:
                os.makedirs(self._start / kept, exist_ok=True)
            folder = tempfile.mkdtemp(prefix="pytest-", dir=self._start / kept if kept else None)
        except OSError as error:
            raise pytest.UsageError(f"--infinishim-ledger is {kept}; needs a writable folder ({error})") from None
        if not kept:
            self._config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        return folder

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_FOLDER] = self._folder

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Iterator[None]:
        before = {tally: tally.calls for tally in LEDGER.tallies()}
        yield
        for tally in LEDGER.tallies():
            tests = tally.record.figures.tests
            if tally.calls > before.get(tally, 0) and len(tests) < TESTS_PER_RECORD and item.nodeid not in tests:
                tests.append(item.nodeid)
                LEDGER.checkpoint(tally)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._recording.close()
        if self._worker:
            return
        self._reading = read_ledgers(self._folder)
        gates = {"ran on the legacy route": self._fallbacks(), "not in the baseline": self._new_sites()}
        self._failures = [(title, sites) for title, sites in gates.items() if sites]
        if self._failures and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _fallbacks(self) -> list[str]:
        if not self._config.option.infinishim_fail_on_fallback:
            return []
        records = filter(is_legacy, self._reading.records)
        fell = [record for record in records if record.decision.route == "legacy" and not was_forced(record)]
        return sorted({_named(record.path, record.line, record.call.operator.rpartition(".")[2]) for record in fell})

    def _new_sites(self) -> list[str]:
        if self._baseline is None:
            return []
        audit = join(scan([self._config.rootpath]), self._reading)
        new = baselines.compare(audit, self._baseline).new
        return [_named(site.path, site.line, site.entry.name) for site in new if site.records]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._worker:
            return
        text = io.StringIO()
        print_summary(self._reading.records, text)
        Printer(text).section("Notices", self._reading.notices)
        terminalreporter.section("infinishim")
        terminalreporter.write(text.getvalue())
        for title, sites in self._failures:
            for site in sites:
                terminalreporter.line(f"FAILED {site}: {title}", red=True)


def _named(path: str, line: int, operator: str) -> str:
    return f"{from_here(path)}:{line} {operator}"
