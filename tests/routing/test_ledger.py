"""The ledger counts every call once, stays bounded, and survives what processes go through."""

import errno
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import warnings

import pytest
import torch

from infinishim.compat.infini import ops
from infinishim.dispatch import dispatcher as dispatch
from infinishim.routing.ledger import counting, layouts
from infinishim.routing.ledger.counting import LEDGER
from infinishim.routing.ledger.records import read_ledgers
from infinishim.routing.operators.attention import PAGED_ATTENTION
from support.paged import Batch
from support.project import command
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
    assert [record.figures.at_least for record in read_ledgers(tmp_path / "ledger").records] == [True, True]


def test_worker_that_ends_well_leaves_exact_counts(ledger, tmp_path):
    assert in_fork(lambda: repeat(16)) == 0
    (record,) = read_ledgers(tmp_path / "ledger").records
    assert (record.figures.calls, record.figures.at_least) == (16, False)


def test_program_that_closes_every_descriptor_gets_no_ledger_line_in_its_own_file(ledger, tmp_path):
    def daemon():
        repeat(1)
        os.closerange(3, 256)
        own = [open(tmp_path / "own.txt", "a") for _ in range(100)]  # noqa: SIM115
        repeat(6)
        LEDGER.flush()
        os._exit(len(own))

    if (child := os.fork()) == 0:
        daemon()
    os.waitpid(child, 0)
    assert (tmp_path / "own.txt").read_text() == ""
    assert calls_on_disk(tmp_path) == {"paged_attention_infinilm": 7}


def test_folder_removed_during_the_run_is_written_again_whole(ledger, tmp_path):
    repeat(2, prefill_call)
    repeat(1)
    shutil.rmtree(tmp_path / "ledger")
    repeat(4)
    LEDGER.flush()
    assert calls_on_disk(tmp_path) == {"paged_attention_infinilm": 5, "paged_attention_prefill_infinilm": 2}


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
    for heads in range(1, 200):
        q, cache = torch.ones(0, heads, 8), torch.ones(1, 1, 4, 8)
        table, lens = torch.zeros(0, 1, dtype=torch.int32), torch.zeros(0, dtype=torch.int32)
        ops.paged_attention_infinilm(q, cache, cache, table, lens, None, 1.0, torch.empty_like(q))
    LEDGER.flush()
    assert len(PAGED_ATTENTION.dispatcher._plans) == 50
    assert [record.mixed for record in ledger()] == [False] * layouts.LAYOUTS + [True]
    assert calls_on_disk(tmp_path) == {"paged_attention_infinilm": 199}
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


def causal_softmax(step):
    ops.causal_softmax_infinilm(torch.ones(2, 1, step), torch.empty(2, 1, step))


def softmax_on_a_slice(step):
    ops.softmax_infinilm(torch.ones(2, step, 700)[:, :, :step], -1, None, torch.empty(2, step, step))


def changing_scale(step):
    ops.scaled_softmax_infinilm(torch.ones(1, 4), 1 / step, torch.empty(1, 4))


def dense_cache(step):
    new, cache = torch.ones(1, 2, 1, 8), torch.ones(1, 2, step, 8)
    ops.kv_caching_infinilm(new, new, torch.zeros(1, dtype=torch.int32), cache, cache.clone())


@pytest.mark.parametrize("call", [causal_softmax, softmax_on_a_slice, changing_scale, dense_cache])
def test_sizes_that_grow_step_by_step_never_exhaust_the_layouts(call, ledger):
    for step in range(1, 121):
        call(step)
    assert sum(record.figures.calls for record in ledger()) == 120
    assert not any(record.mixed for record in ledger())


@pytest.mark.parametrize("option", ["page_size", "head_dim"])
def test_sizes_that_a_target_tells_apart_never_share_a_record(option, ledger):
    for size in (256, 200):
        run(*decode_call(Batch([1], [9], **{option: size})))
    assert len(ledger()) == 2


def test_pools_on_either_side_of_two_to_the_31_elements_never_share_a_record():
    batch = Batch([1], [9])
    operator, page = PAGED_ATTENTION.operator, batch.k_cache[:1]
    seen = set()
    for pages in (2**31 // page.numel() - 1, 2**31 // page.numel()):
        batch.k_cache = batch.v_cache = page.expand(pages, -1, -1, -1)
        seen.add(layouts.layout_of(operator.describe(decode_call(batch)[1:])[0], sized=True))
    assert len(seen) == 2


def test_file_that_is_named_twice_by_different_paths_counts_once(ledger, tmp_path, monkeypatch):
    repeat(1)
    monkeypatch.chdir(tmp_path)
    assert len(read_ledgers("ledger", tmp_path / "ledger").records) == 1


@pytest.mark.parametrize("option", ["--output", "--write-baseline"])
def test_report_never_replaces_a_ledger_even_one_that_it_was_not_given(option, ledger, tmp_path):
    repeat(1)
    (file,) = (tmp_path / "ledger").iterdir()
    before = file.read_bytes()
    done = command("audit", tmp_path, option, file)
    assert (done.exit_code, file.read_bytes()) == (2, before)
    assert "which is a ledger" in done.stderr
