"""Routed attention under torch.compile."""

import inspect

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from infinishim.canonical import flash_attn_varlen_func, flash_attn_with_kvcache, reshape_and_cache_flash
from infinishim.canonical.providers import CacheWrite
from infinishim.compat.infini import ops
from infinishim.routing import InfiniLMDeprecationWarning, LegacyFallbackWarning, policy
from support import DEVICE, plugins
from support.paged import Batch
from support.reference import assert_matches
from support.routes import indices


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def decode_step(q, k, v, slots, k_cache, v_cache, table, lens):
    ops.paged_caching_infinilm(k, v, slots, k_cache, v_cache)
    out = torch.empty_like(q)
    ops.paged_attention_infinilm(q, k_cache, v_cache, table, lens, None, 0.125, out)
    return out + 1


def step_inputs(lengths, **options):
    """A batch whose last tokens are not cached yet, with K and V halves of one buffer."""
    batch = Batch([1] * len(lengths), lengths, device=DEVICE, **options)
    slots = [pages[-1] * 16 + (length - 1) % 16 for pages, length in zip(batch.pages, lengths, strict=True)]
    pool = torch.stack([batch.k_cache, batch.v_cache])
    for slot in slots:
        pool[:, slot // 16, :, slot % 16] = torch.nan
    k, v = (torch.stack([tokens[-1] for tokens in side]) for side in (batch.keys, batch.values))
    return batch, (batch.q, k, v, indices(*slots, dtype=torch.int64), *pool, batch.table, batch.lens)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_serves_every_batch_size_and_writes_the_cache(backend):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(decode_step, fullgraph=True, dynamic=True, backend=counter)
    for lengths in ([100, 9, 30], [40, 100, 7, 18, 3]):
        batch, inputs = step_inputs(lengths)
        for _ in range(3):
            assert_matches(compiled(*inputs), batch.expected() + 1)
        torch.testing.assert_close(inputs[4], batch.k_cache, rtol=0, atol=0, equal_nan=True)
    assert counter.frame_count == 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("sliced", ["outside", "inside"])
def test_inductor_hands_over_the_callers_pool_and_not_a_clone(sliced, dynamic, fresh_router, monkeypatch):
    seen = []

    def prepare(op, platform):
        return lambda args: seen.append([args[cache.position].data_ptr() for cache in (op.k_cache, op.v_cache)])

    def write(k, slots, *caches):
        k_cache, v_cache = caches if sliced == "outside" else caches[0][1]
        ops.paged_caching_infinilm(k, k, slots, k_cache.transpose(1, 2), v_cache.transpose(1, 2))

    plugins.register(monkeypatch, "spy", prepare, CacheWrite)
    pools = torch.zeros(2, 2, 2, 5, 16, 3, 8)
    compiled = torch.compile(write, fullgraph=True, dynamic=dynamic)
    with policy(providers=["spy"]):
        for pool in reversed(pools.unbind()):
            compiled(torch.ones(4, 3, 8), torch.arange(4), *(pool[1] if sliced == "outside" else [pool]))
            assert seen.pop() == [cache.data_ptr() for cache in pool[1]]


LAYERS = {
    "halves": lambda layer: layer.view(2, 5, 16, 3, 8).unbind(0),
    "interleaved": lambda layer: layer.view(5, 2, 16, 3, 8).unbind(1),
    "side by side": lambda layer: layer.view(2, 40, 3, 16).chunk(2, -1),
    "latent": lambda layer: (keys := layer.view(2, 5, 16, 3, 8)[0], keys[..., :4]),
    "narrow values": lambda layer: (layer.view(2, 5, 16, 3, 8)[0], layer.view(2, 5, 16, 3, 8)[1, ..., :4]),
}

needs_2_8 = pytest.mark.skipif(torch.__version__ < "2.8", reason="torch cannot trace dynamic inputs that overlap")


def write_layer(new, slots, scale, k_cache, v_cache):
    reshape_and_cache_flash(new, new[..., : v_cache.shape[-1]], slots, scale, scale, "auto", k_cache, v_cache)


def assert_writes_each_layer(compiled, caches_of, layers):
    for layer in layers:
        pool, expected, new = torch.zeros(5, 3840), torch.zeros(5, 3840), torch.randn(4, 3, 8)
        compiled(new, torch.arange(4), torch.ones(1), *caches_of(pool[layer]))
        for cache in caches_of(expected[layer]):
            cache[0, :4] = new[..., : cache.shape[-1]]
        assert torch.equal(pool, expected), f"layer {layer}"


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=needs_2_8)])
@pytest.mark.parametrize("layout", ["interleaved", "side by side", "latent"])
def test_graph_given_overlapping_views_writes_the_layer_that_it_is_given(layout, dynamic):
    compiled = torch.compile(write_layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_writes_each_layer(compiled, LAYERS[layout], [1, 0, 2, 1])


def test_disk_cache_does_not_serve_the_graph_of_other_views():
    for layout, layer in [("latent", 1), ("latent", 2), ("narrow values", 1)]:
        torch.compiler.reset()
        assert_writes_each_layer(torch.compile(write_layer, fullgraph=True, dynamic=False), LAYERS[layout], [layer])


@pytest.mark.parametrize(("layout", "dynamic"), [("halves", False), pytest.param("interleaved", True, marks=needs_2_8)])
def test_layers_share_a_graph_where_that_is_safe(layout, dynamic):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(write_layer, fullgraph=True, dynamic=dynamic, backend=counter)
    assert_writes_each_layer(compiled, LAYERS[layout], [2, 3, 4])
    assert counter.frame_count == 1


def test_layers_share_a_graph_that_only_reads_their_overlapping_views():
    counter, pool, q = CompileCounterWithBackend("aot_eager"), torch.randn(3, 3840), torch.randn(5, 1, 3, 8)
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, dynamic=False, backend=counter)
    for k, v in map(LAYERS["interleaved"], pool):
        expected = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)))
        torch.testing.assert_close(compiled(q, k, v), expected.transpose(1, 2))
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_graph_recorded_by_the_compiler_replays_on_new_queries():
    batch, inputs = step_inputs([700, 9, 30])
    for cache in inputs[4:6]:
        torch._dynamo.mark_static_address(cache)
    compiled = torch.compile(decode_step, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        batch.q.normal_()
        assert_matches(compiled(*inputs), batch.expected() + 1)


def test_compiled_site_warns_and_is_counted_at_its_line(ledger, fresh_router):
    batch, inputs = step_inputs([9, 30], index_dtype=torch.int64)
    compiled = torch.compile(decode_step, fullgraph=True, backend="aot_eager")
    with torch.inference_mode(), pytest.warns(DeprecationWarning) as caught:
        for _ in range(3):
            assert_matches(compiled(*inputs), batch.expected() + 1)
    line = inspect.getsourcelines(decode_step)[1] + 3
    at_site = {warning.category for warning in caught if (warning.filename, warning.lineno) == (__file__, line)}
    assert at_site == {InfiniLMDeprecationWarning, LegacyFallbackWarning}
    counted = {(record.path, record.line): (record.decision.route, record.figures.calls) for record in ledger()}
    assert counted == {(__file__, line - 2): ("canonical", 3), (__file__, line): ("legacy", 3)}


def test_canonical_functions_compile_and_append():
    batch = Batch([2, 2, 2], [9, 30, 20], device=DEVICE)

    def both(q, k, v, k_new, v_new, lens):
        appended = flash_attn_with_kvcache(
            q.unflatten(0, (-1, 2)), k, v, k_new, v_new, cache_seqlens=lens - 2, block_table=batch.table, causal=True
        )
        return appended, *flash_attn_varlen_func(
            q, k, v, batch.cu_q, batch.cu_k, 2, 30, causal=True, block_table=batch.table, return_attn_probs=True
        )

    new = [torch.stack([tokens[-2:].neg_() for tokens in side]) for side in (batch.keys, batch.values)]
    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    appended, packed, lse, _ = compiled(batch.q, batch.k_paged, batch.v_paged, *new, batch.lens)
    expected, expected_lse = batch.expected_with_lse()
    assert_matches(appended, expected)
    assert_matches(packed, expected)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-3, atol=1e-3)
