"""The ledger counts every call once, stays bounded, and survives what processes go through."""

import errno
import multiprocessing
import os
import signal
import sys
import threading
import warnings

import pytest
import torch

from infinishim.dispatch import dispatcher as dispatch
from infinishim.routing.ledger import counting
from infinishim.routing.ledger.counting import LEDGER
from infinishim.routing.ledger.records import read_ledgers
from infinishim.routing.operators.attention import PAGED_ATTENTION
from support.paged import Batch
from support.reference import assert_matches
from support.routes import decode_call, prefill_call, run

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def calls_on_disk(tmp_path):
    reading = read_ledgers(tmp_path / "ledger")
    assert not reading.notices
    totals = {}
    for record in reading.records:
        name = record.call.operator.rpartition(".")[2]
        totals[name] = totals.get(name, 0) + record.figures.calls
    return totals


def repeat(times, call=decode_call):
    empty = call(Batch([], []))
    for _ in range(times):
        run(*empty)


def in_fork(target):
    child = multiprocessing.get_context("fork").Process(target=target)
    child.start()
    child.join()
    return child.exitcode


def test_file_holds_what_memory_does_and_no_tensor_values(ledger, tmp_path):
    batch = Batch([1], [1237], index_dtype=torch.int64)
    for _ in range(5):
        run(*decode_call(batch))
    LEDGER.flush()
    (stored,), (kept,) = read_ledgers(tmp_path / "ledger").records, ledger()
    assert (stored.call, stored.decision, stored.line, stored.figures.calls) == (kept.call, kept.decision, kept.line, 5)
    assert stored.decision.reasons[0].code == "index-dtype"
    (file,) = (tmp_path / "ledger").iterdir()
    assert "1237" not in file.read_text().split("\n", 1)[1].replace(stored.path, "")


def test_nothing_is_written_unless_asked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    repeat(3)
    LEDGER.flush()
    assert not list(tmp_path.iterdir())


def test_eight_threads_lose_no_count(ledger, tmp_path):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    threads = [threading.Thread(target=repeat, args=(500,)) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    sys.setswitchinterval(interval)
    LEDGER.flush()
    assert calls_on_disk(tmp_path) == {"paged_attention_infinilm": 4000}


def test_fork_neither_loses_nor_doubles_counts(ledger, tmp_path):
    repeat(5)
    assert in_fork(lambda: repeat(7)) == 0
    repeat(1)
    LEDGER.flush()
    assert calls_on_disk(tmp_path) == {"paged_attention_infinilm": 13}
    assert len(list((tmp_path / "ledger").iterdir())) == 2


def test_killed_process_leaves_every_site_and_most_of_its_counts(ledger, tmp_path):
    def doomed():
        repeat(100)
        repeat(1, prefill_call)
        os.kill(os.getpid(), signal.SIGKILL)

    assert in_fork(doomed) == -signal.SIGKILL
    assert calls_on_disk(tmp_path) == {"paged_attention_infinilm": 64, "paged_attention_prefill_infinilm": 1}


@pytest.mark.parametrize("fault", ["unwritable", "full"])
def test_bad_folder_warns_once_and_inference_goes_on(fault, tmp_path, monkeypatch):
    def full_disk(descriptor, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "unwritable":
        (tmp_path / "ledger").write_text("a file where the folder should be")
    else:
        monkeypatch.setattr(counting.os, "write", full_disk)
    batch = Batch([1], [9])
    with LEDGER.recording(tmp_path / "ledger"), pytest.warns(RuntimeWarning, match="cannot write its ledger") as caught:
        for call in (decode_call, decode_call, prefill_call):
            assert_matches(run(*call(batch)), batch.expected())
        assert sum(record.figures.calls for record in LEDGER.records()) == 3
    assert sum(warning.category is RuntimeWarning for warning in caught) == 1


def test_bad_folder_does_not_raise_even_if_warnings_are_errors(tmp_path, capsys):
    (tmp_path / "ledger").touch()
    with LEDGER.recording(tmp_path / "ledger"), warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        repeat(2)
    assert capsys.readouterr().err.count("cannot write its ledger") == 1


def test_endless_layouts_keep_plans_records_and_file_bounded(ledger, tmp_path, monkeypatch, fresh_router):
    monkeypatch.setattr(dispatch, "PLAN_LIMIT", 50)
    function, *args = decode_call(Batch([], []))
    for step in range(1, 1500):
        function(*args[:-2], 1 / step, args[-1])
    LEDGER.flush()
    assert len(PAGED_ATTENTION.dispatcher._plans) == 50
    assert [record.mixed for record in ledger()] == [False] * counting.LAYOUTS + [True]
    assert calls_on_disk(tmp_path) == {"paged_attention_infinilm": 1499}
    assert sum(file.stat().st_size for file in (tmp_path / "ledger").iterdir()) < 200_000


def test_token_counts_share_records(ledger):
    for tokens in range(33, 65):
        run(*prefill_call(Batch([tokens], [64], head_dim=8)))
    assert [record.figures.calls for record in ledger()] == [32]


def test_aligned_and_misaligned_calls_get_a_record_each_although_one_provider_takes_both(ledger):
    batch = Batch([1], [9])
    memory = torch.randn(batch.q.numel() + 1).half()
    for q in (memory[:-1], memory[1:], memory[1:]):
        batch.q = q.view_as(batch.q)
        run(*decode_call(batch))
    assert len({record.decision.provider for record in ledger()}) == 1
    assert sorted((each.call.tensors[0].misalignment, each.figures.calls) for each in ledger()) == [(0, 1), (2, 2)]
