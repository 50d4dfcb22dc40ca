"""What `pytest --infinishim` does. Under xdist each worker writes a ledger, and the controller reads them all."""

import contextlib
import io
import os
import shutil
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from infinishim.audit import baseline as baselines
from infinishim.audit.pytest_gates import Gates
from infinishim.audit.summary import print_summary
from infinishim.audit.text import Printer
from infinishim.routing.ledger.counting import LEDGER, Tally
from infinishim.routing.ledger.records import Reading, Record, read_ledgers

TESTS_PER_RECORD = 20

_FOLDER = "infinishim_folder"
_OFFENCES = "infinishim_offences"
"""An attribute of a test's report, with which xdist sends it to the controller."""


class _Recent:
    """The calls of this process and of its children, since it was last asked."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._own: dict[Tally, int] = {}
        self._children: dict[Path, tuple[int, list[int]]] = {}  # a file's size, and the calls of each record

    def tallies(self) -> list[Tally]:
        before, self._own = self._own, {tally: tally.calls for tally in LEDGER.tallies()}
        return [tally for tally, calls in self._own.items() if calls > before.get(tally, 0)]

    def of_children(self) -> Iterator[Record]:
        for path in self._folder.glob("*.jsonl"):
            size, before = self._children.get(path, (0, []))
            if str(path) != LEDGER.path and (now := path.stat().st_size) != size:
                records = read_ledgers(path).records
                self._children[path] = now, [record.figures.calls for record in records]
                yield from (each for at, each in enumerate(records) if [each.figures.calls] != before[at : at + 1])


def _described(offences: dict[str, list[str]]) -> str:
    return "\n".join("\n    ".join([line, *details]) for line, details in offences.items())


class Session:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._worker: dict[str, Any] | None = getattr(config, "workerinput", None)
        self._reading = Reading([], [])
        self._start = config.invocation_params.dir
        self._gates = Gates(
            config.rootpath, self._start, config.option.infinishim_fail_on_fallback, self._load_baseline()
        )
        self._blamed: set[str] = set()
        self._offences: dict[str, list[str]] = {}
        # A folder for each worker, so that it can tell its own children's files.
        self._folder = (
            os.path.join(self._worker[_FOLDER], self._worker["workerid"]) if self._worker else self._make_folder()
        )
        self._recent = _Recent(self._folder)
        self._recording = contextlib.ExitStack()
        self._recording.enter_context(LEDGER.recording(self._folder))
        config.add_cleanup(self._recording.close)

    def _load_baseline(self) -> baselines.Baseline | None:
        path = self._config.option.infinishim_baseline
        try:
            return baselines.load(self._start / path) if path else None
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

    def pytest_runtest_logstart(self) -> None:
        """Calls made so far, during collection for one, are not this test's."""
        self._recent.tallies()
        list(self._recent.of_children())

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        report: pytest.TestReport = (yield).get_result()
        if report.when == "setup" and report.passed:  # the test must still run, and answers for its fixtures
            return
        tallies = self._recent.tallies()
        for tally in tallies:
            tests = tally.record.figures.tests
            if len(tests) < TESTS_PER_RECORD and item.nodeid not in tests:
                tests.append(item.nodeid)
                LEDGER.checkpoint(tally)
        offences = self._gates.offences([*(tally.snapshot() for tally in tallies), *self._recent.of_children()])
        if not offences:
            return
        setattr(report, _OFFENCES, list(offences))
        if report.failed:
            report.sections.append(("infinishim", _described(offences)))
        else:  # a skip or an expected failure does not excuse a call that ran
            report.outcome, report.longrepr = "failed", _described(offences)
            vars(report).pop("wasxfail", None)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._blamed.update(getattr(report, _OFFENCES, ()))

    @pytest.hookimpl(tryfirst=True)  # before the JUnit file is written
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        LEDGER.flush()
        if self._worker:
            return
        self._reading = read_ledgers(self._folder)
        self._offences = self._gates.offences(self._reading.records)
        if stray := {line: details for line, details in self._offences.items() if line not in self._blamed}:
            self._report_error(f"Outside any test:\n{_described(stray)}")
            if session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _report_error(self, text: str) -> None:
        """As an error of collection, which the last line and JUnit count, but which `--lf` does not look for."""
        report, plugins = pytest.CollectReport("infinishim", "failed", text, []), self._config.pluginmanager
        terminal = plugins.get_plugin("terminalreporter")
        left_out = list(filter(None, (terminal, plugins.get_plugin("lfplugin"))))
        plugins.subset_hook_caller("pytest_collectreport", left_out)(report=report)
        if terminal:
            terminal.stats.setdefault("error", []).append(report)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._worker:
            return
        text = io.StringIO()
        print_summary(self._reading.records, text)
        Printer(text).section("Notices", self._reading.notices)
        terminalreporter.section("infinishim")
        terminalreporter.write(text.getvalue())
        for line in self._offences:
            terminalreporter.line(line, red=True)
