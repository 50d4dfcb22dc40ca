"""Shadow verification catches planted layout bugs, and leaves right calls alone."""

import dataclasses
import pickle
import random

import pytest
import torch
from typer.testing import CliRunner

from infinishim.canonical.providers import CacheWrite, Reason
from infinishim.cli.main import build
from infinishim.compat.infini import ops
from infinishim.dispatch.comparing.verdict import relative_error
from infinishim.routing import VerificationError, VerificationWarning, policy
from infinishim.routing.ledger.layouts import LAYOUTS
from infinishim.routing.verification import reproducers
from support import DEVICE, plugins
from support.paged import Batch
from support.reference import assert_matches
from support.routes import OURS, decode_call, indices, only, prefill_call, run

pytestmark = pytest.mark.usefixtures("fresh_router")


def as_if_token_major(cache):
    _, page, heads, size = cache.shape
    return cache.as_strided(cache.shape, (page * heads * size, heads * size, size, 1))


@pytest.fixture
def buggy(monkeypatch):
    """A provider that takes every cache for token-major."""

    def prepare(op, platform):
        return dataclasses.replace(op, k=as_if_token_major(op.k), v=as_if_token_major(op.v)).prepare_torch(platform)

    plugins.register(monkeypatch, "buggy", prepare)
    with policy(providers=["buggy"]):
        yield


def replay(*args):
    return CliRunner().invoke(build(("replay",)), ["replay", *map(str, args)])


@pytest.mark.parametrize("route", OURS)
def test_right_calls_raise_no_alarm_and_record_their_error(route, ledger):
    batch = Batch([5, 0, 1], [40, 3, 9], device=DEVICE, strided=True, alibi=True)
    with only(route), policy(verify=1, on_mismatch="raise"):
        for _ in range(2):
            assert_matches(run(*prefill_call(batch)), batch.expected())
    (record,) = ledger()
    assert (record.figures.verified, record.figures.mismatches) == (2, 0)
    assert record.figures.worst_error < 2e-3


def test_first_call_of_each_layout_is_verified_and_then_the_share(ledger):
    state = random.getstate()
    with policy(verify=1e-9):
        for heads in (2, 2, 4):
            run(*decode_call(Batch([1], [3], heads=heads)))
    assert {(record.figures.calls, record.figures.verified) for record in ledger()} == {(2, 1), (1, 1)}
    call = prefill_call(Batch([1], [3]))
    with policy(verify=0.25):
        for _ in range(300):
            run(*call)
    (sampled,) = (record for record in ledger() if record.figures.calls == 300)
    assert 30 < sampled.figures.verified < 130
    assert random.getstate() == state


def test_layout_bug_is_caught_only_on_the_layout_that_shows_it(buggy, ledger):
    with policy(verify=0.01):
        run(*decode_call(Batch([1], [32], token_major=True)))
        with pytest.warns(VerificationWarning, match="on buggy differs .* out is off by"):
            run(*decode_call(Batch([1], [32])))
    assert [record.figures.mismatches for record in ledger()] == [0, 1]
    assert ledger()[1].figures.worst_error > 0.1


def test_new_layout_is_verified_at_a_site_with_too_many_to_tell_apart(buggy, ledger):
    with policy(verify=1e-9):
        for heads in range(1, LAYOUTS + 2):
            run(*decode_call(Batch([1], [3], heads=heads, kv_heads=1, head_dim=8, token_major=True)))
        with pytest.warns(VerificationWarning, match="on buggy differs"):
            for _ in range(3):
                run(*decode_call(Batch([1], [32])))
    (mixed,) = (record.figures for record in ledger() if record.mixed)
    assert (mixed.calls, mixed.verified, mixed.mismatches) == (4, 2, 1)


def test_worst_error_outlasts_a_later_call_that_agrees(buggy, ledger):
    batch = Batch([1], [32])
    with policy(verify=1), pytest.warns(VerificationWarning):
        for _ in range(2):
            run(*decode_call(batch))
            batch.v_cache.zero_()  # the same in any layout
    (record,) = ledger()
    assert (record.figures.verified, record.figures.mismatches) == (2, 1)
    assert record.figures.worst_error > 0.1


def test_replay_keeps_the_promise_of_a_finite_cache_under_which_the_call_ran(monkeypatch, tmp_path):
    def prepare(op, platform):
        return lambda args: args[-1].zero_()

    plugins.register(monkeypatch, "leaky", prepare, rules=[lambda op, platform: [Reason("nan-leak", "loads tiles")]])
    settings = policy(providers=["leaky"], finite_cache=True, verify=1, reproducers=tmp_path)
    with settings, pytest.warns(VerificationWarning):
        run(*decode_call(Batch([1], [32])))
    assert "MISMATCH" in replay(*tmp_path.iterdir()).output


def test_reproducer_holds_only_the_pages_used_and_replays(buggy, tmp_path):
    batch = Batch([1, 1, 1], [32, 16, 4000])
    batch.lens[2] = 0  # its table row is stale
    with policy(verify=1, on_mismatch="raise", reproducers=tmp_path), pytest.raises(VerificationError, match="replay"):
        run(*decode_call(batch))
    (path,) = tmp_path.iterdir()
    assert len(reproducers.load(path).arguments["k_cache"]) == 3
    assert path.stat().st_size < 50_000
    again, elsewhere = replay(path), replay(path, "--provider", "sdpa")
    assert (again.exit_code, elsewhere.exit_code) == (1, 0)
    assert "MISMATCH" in again.output


def test_cache_write_is_applied_once_and_compared_without_cloning_the_pool(monkeypatch):
    applied = []

    def prepare(op, platform):
        write = dataclasses.replace(
            op, v_cache=op.v_cache.as_strided(op.v_cache.shape, (1, 256, 128, 1))
        ).prepare_torch(platform)
        return lambda args: applied.append(write(args))

    plugins.register(monkeypatch, "buggy", prepare, CacheWrite)
    # 256 GiB apiece by their shape, so a clone could not even be allocated; the pages share memory.
    k_cache, v_cache = (torch.zeros(2**24 + 8192).as_strided((2**24, 2, 16, 128), (1, 2048, 128, 1)) for _ in "kv")
    k, slots = torch.randn(2, 2, 128), torch.tensor([5, 16 * 9000 + 3])
    with policy(verify=1, on_mismatch="raise"):
        ops.paged_caching_infinilm(k, k, slots, k_cache, v_cache)
        with policy(providers=["buggy"]), pytest.raises(VerificationError, match="v_cache is off by"):
            ops.paged_caching_infinilm(-k, -k, slots, k_cache, v_cache)
    assert len(applied) == 1


@pytest.mark.parametrize("rows", [None, (5, 2)])
def test_reproducer_holds_only_the_used_corner_of_a_dense_cache(rows, buggy, tmp_path):
    q, cache = torch.randn(2, 1, 2, 16), torch.randn(8, 2, 500, 16).transpose(1, 2)
    options = {"cache_seqlens": indices(7, 20).cpu(), "cache_batch_idx": rows and indices(*rows).cpu()}
    with policy(verify=1, on_mismatch="raise", reproducers=tmp_path), pytest.raises(VerificationError):
        ops.flash_attn_with_kvcache(q, cache, cache, out=torch.empty_like(q), **options)
    (path,) = tmp_path.iterdir()
    assert reproducers.load(path).arguments["k_cache"].shape == (2, 20, 2, 16)
    assert (replay(path).exit_code, replay(path, "--provider", "sdpa").exit_code) == (1, 0)


def test_rounding_of_turned_queries_under_sharp_scores_raises_no_alarm(ledger):
    torch.manual_seed(0)
    with policy(verify=1, on_mismatch="raise"):
        for _ in range(10):
            q, k, v, new = ((5 * torch.randn(2, length, 8, 64)).bfloat16() for length in (3, 200, 200, 3))
            angles = 6 * torch.rand(200, 32)
            tables = angles.cos().bfloat16(), angles.sin().bfloat16()
            ops.flash_attn_with_kvcache(q, k, v, new, new, *tables, 150, causal=True, out=torch.empty_like(q))
    assert [(record.figures.verified, record.figures.mismatches) for record in ledger()] == [(10, 0)]


def test_last_bit_of_a_float64_is_a_small_error():
    ones = torch.ones(2, 16, dtype=torch.float64)
    assert relative_error(ones + 2**-52, ones) == 2**-52


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("save", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value, protocol=2))])
def test_replay_runs_no_pickled_code(save, tmp_path):
    save({"format": "infinishim-reproducer", "version": LeavesAMark(tmp_path / "mark")}, tmp_path / "saved.pt")
    result = replay(tmp_path / "saved.pt")
    assert result.exit_code == 2
    assert "other than tensors" in result.output
    assert not (tmp_path / "mark").exists()
