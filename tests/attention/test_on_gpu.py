"""What only a GPU can show about routed calls: no sync, no allocation, and graphs that replay."""

import contextlib

import pytest
import torch

from infinishim.compat.infini import ops
from infinishim.routing import NoProviderError, explain, policy
from support.paged import Batch
from support.reference import assert_matches
from support.routes import EVERYWHERE, decode_call, only, prefill_call, run

pytestmark = pytest.mark.gpu

STEPS = pytest.mark.parametrize(("call", "q_lens"), [(decode_call, [1] * 4), (prefill_call, [40, 3, 0, 1])])


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@STEPS
@pytest.mark.parametrize("route", ["native", "legacy", "fa2", "fa4"])
def test_graph_replays_after_lengths_and_tables_change_and_nothing_syncs(call, q_lens, route):
    first, second = Batch(q_lens, [600, 300, 9, 5], **EVERYWHERE), Batch(q_lens, [257, 700, 0, 400], **EVERYWHERE)
    graph = torch.cuda.CUDAGraph()
    with only(route):
        with no_sync():
            run(*call(first))
        with torch.cuda.graph(graph):
            run(*call(first))
    for name in ("q", "k_cache", "v_cache", "table", "lens", "out"):
        getattr(first, name).copy_(getattr(second, name))
    graph.replay()
    assert_matches(first.out, second.expected())


@STEPS
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_warm_step_allocates_only_its_scratch(call, q_lens, index_dtype):
    batch = Batch(q_lens, [600, 300, 9, 5], index_dtype=index_dtype, strided=True, **EVERYWHERE)
    slots = torch.arange(5, device="cuda")

    def step():
        ops.paged_caching_infinilm(batch.keys[3], batch.values[3], slots, batch.k_cache, batch.v_cache)
        run(*call(batch))

    step()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    with no_sync():
        step()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] - before == 1


@STEPS
@pytest.mark.parametrize(("page_size", "provider"), [(256, "fa2"), (16, None)])
def test_fa2_takes_pages_of_256_and_leaves_16_to_legacy(call, q_lens, page_size, provider):
    batch = Batch(q_lens, [600, 300, 9, 5], device="cuda", page_size=page_size, alibi=True)
    with only("fa2"), policy(fallback=True):
        assert explain(*call(batch)).provider == provider
        assert_matches(run(*call(batch)), batch.expected())


@pytest.mark.parametrize(("call", "queries"), [(decode_call, 1), (prefill_call, 5)])
@pytest.mark.parametrize("page_size", [16, 64, 128, 256])
def test_fa4_leaks_nan_exactly_where_it_asks_for_a_finite_cache(page_size, call, queries):
    batch = Batch([queries], [5], device="cuda", page_size=page_size, head_dim=128)
    with only("fa4"):
        refused = explain(*call(batch), target="fa4").route == "legacy"
        with policy(finite_cache=True):
            assert bool(run(*call(batch)).isnan().any()) == refused


def test_provider_that_syncs_is_refused_under_capture():
    batch = Batch([1], [9], device="cuda")
    with only("sdpa"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        batch.out.zero_()
        with pytest.raises(NoProviderError, match="cannot be captured"):
            run(*decode_call(batch))


def test_checking_and_verifying_pause_under_capture(ledger):
    batch, graph = Batch([1, 1], [9, 40], device="cuda"), torch.cuda.CUDAGraph()
    with policy(check=True, verify=1, on_mismatch="raise"):
        run(*decode_call(batch)).zero_()
        with torch.cuda.graph(graph):
            run(*decode_call(batch))
    graph.replay()
    assert_matches(batch.out, batch.expected())
    assert [(record.figures.calls, record.figures.verified) for record in ledger()] == [(2, 1)]
