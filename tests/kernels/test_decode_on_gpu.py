"""What only a GPU can show of decode: graphs, streams, threads, huge tensors and compilation."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("triton")

import triton

from infinishim.dispatch.arguments import describe
from infinishim.dispatch.detect import platform_of
from infinishim.kernels.cache_write import CacheWrite
from support.paged import Batch
from support.prefill import attention, paged_fields
from support.reference import assert_matches, attend

pytestmark = pytest.mark.gpu


def batch_of(kv_lens, **options):
    return Batch([1] * len(kv_lens), kv_lens, heads=8, kv_heads=2, device="cuda", **options)


def prepared(batch, vendor="nvidia", **changes):
    """A runner for the batch as batched queries, and its arguments."""
    queries = {"q": batch.q[:, None], "out": batch.out[:, None], "cu_q": None}
    op, args = attention(**paged_fields(batch, **{**queries, **changes}))
    return op.prepare_triton(platform_of(op.q.device)._replace(vendor=vendor)), args


def captured(run, args, calls=1):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            run(args)
    return graph


@pytest.mark.parametrize("vendor", ["nvidia", "iluvatar"])
def test_graph_replays_after_lengths_and_tables_change_in_place(vendor):
    batch = batch_of([7, 3000, 900, 0])
    lens, table = torch.ones_like(batch.lens), torch.zeros_like(batch.table)
    graph = captured(*prepared(batch, vendor, kv_lens=lens, table=table))
    for order in ([0, 1, 2, 3], [1, 3, 0, 2], [3, 3, 3, 3], [1, 1, 1, 1]):
        lens.copy_(batch.lens[order])
        table.copy_(batch.table[order])
        batch.out.fill_(torch.nan)
        graph.replay()
        for row, b in enumerate(order):
            expected, _ = attend(batch.q[row : row + 1], batch.keys[b], batch.values[b], scale=batch.scale)
            assert_matches(batch.out[row], expected)


def test_call_does_not_sync_and_holds_no_memory():
    batch = batch_of([7, 3000])
    prepared(batch)  # On an untested Triton, this tries the kernel.
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run, args = prepared(batch)
        run(args)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_allocated() == before
    assert_matches(batch.out, batch.expected())


def test_back_to_back_calls_each_see_the_result_of_the_one_before():
    batch = batch_of([2000, 300])
    run, args = prepared(batch)
    start, swapped = batch.q.clone(), [args[3], *args[1:3], args[0], *args[4:]]

    def chain(between):
        batch.q.copy_(start)
        for step in range(3):
            run(swapped if step % 2 else args)
            between()
        return batch.out.clone()

    expected = chain(torch.cuda.synchronize)
    graph = captured(lambda _: chain(lambda: None), None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(batch.out, expected)


def test_indices_that_the_overlapped_kernel_writes_are_read_after_it():
    batch = batch_of([2000, 300])
    run, args = prepared(batch)

    def writer(lens, table):
        """A cache write that puts its two sources into the batch's lengths and table."""
        sources = [tensor.view(1, 1, -1) for tensor in (lens, table)]
        targets = [tensor.view(1, 1, 1, -1) for tensor in (batch.lens, batch.table)]
        tensors = [*sources, torch.zeros(1, dtype=torch.int64, device="cuda"), *targets]
        op = CacheWrite(*(describe("tensor", at, tensor) for at, tensor in enumerate(tensors)))
        write = op.prepare_triton(platform_of(op.k.device))
        return lambda: write(tensors)

    spoil = writer(torch.full_like(batch.lens, 2**31 - 1), torch.full_like(batch.table, -5))
    mend = writer(batch.lens.clone(), batch.table.clone())
    graph = captured(lambda _: (spoil(), run(args), mend(), run(args)), None)
    expected = batch.expected()
    for _ in range(20):
        graph.replay()
        assert_matches(batch.out, expected)


@pytest.mark.parametrize("packed", [False, True])
def test_random_ragged_batches_match(packed):
    for size, longest in ((1, 40_000), (3, 9000), (30, 3000), (67, 2000), (300, 700)):
        kv_lens = (torch.rand(size) ** 3 * longest).int().tolist()
        batch = batch_of(kv_lens)
        run, args = prepared(batch, **({"q": batch.q, "out": batch.out, "cu_q": batch.cu_q} if packed else {}))
        run(args)
        assert_matches(batch.out, batch.expected())


@pytest.mark.parametrize("mode", ["one stream", "own streams", "graphs"])
def test_concurrent_callers_of_one_runner_do_not_share_scratch(mode):
    batches = [batch_of([3000, 500]) for _ in range(4)]
    run = prepared(batches[0])[0]
    arguments = [prepared(batch)[1] for batch in batches]
    graphs = [captured(run, args, calls=5) for args in arguments] if mode == "graphs" else None
    expected = [batch.expected() for batch in batches]
    torch.cuda.synchronize()

    def work(index):
        with torch.cuda.stream(torch.cuda.default_stream() if mode == "one stream" else torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)  # The calls queue up behind this, and then run side by side.
            worst = torch.zeros((), device="cuda")
            for _ in range(50):
                graphs[index].replay() if graphs else run(arguments[index])
                worst = torch.maximum(worst, (batches[index].out - expected[index]).abs().max())
            return worst.item()

    with ThreadPoolExecutor(4) as pool:
        assert all(error < 2e-3 for error in pool.map(work, range(4)))


def test_page_past_2_to_the_31_elements_is_reached():
    batch = batch_of([16])
    pool = torch.empty(2**19 + 2, 2, 16, 2, 64, dtype=torch.float16, device="cuda")
    pool[-1, 0], pool[-1, 1] = batch.keys[0], batch.values[0]
    run, args = prepared(batch, k=pool[:, 0], v=pool[:, 1], table=torch.full_like(batch.table, 2**19 + 1))
    run(args)
    assert_matches(batch.out, batch.expected())


def test_batch_beyond_65535_matches():
    batch = batch_of([3, 0, 300, 17, 40, 1, 64])

    def tiled(tensor):
        return torch.cat([tensor] * 10_000)

    out = tiled(batch.out[:, None])
    run, args = prepared(batch, q=tiled(batch.q[:, None]), out=out, table=tiled(batch.table), kv_lens=tiled(batch.lens))
    run(args)
    assert_matches(out, tiled(batch.expected()))


def test_new_batch_size_table_width_or_pool_compiles_nothing(monkeypatch):
    prepared(batch_of([5, 9]))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for kv_lens in ([1], [240] * 16, [4000, 3, 77], [20] * 333):
        batch = batch_of(kv_lens)
        run, args = prepared(batch)
        run(args)
        assert_matches(batch.out, batch.expected())
    assert compiled == []
