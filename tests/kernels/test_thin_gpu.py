"""Hopper's kernel on thin tiles: decodes, and a few queries for each sequence."""

import random

import pytest
import torch

pytest.importorskip("triton")

from support.prefill import (
    assert_paged_call_matches,
    batched_fields,
    dense_fields,
    llama_batch,
    on_hopper,
    packed_fields,
)
from support.reference import assert_matches

pytestmark = pytest.mark.gpu

FP8 = torch.float8_e4m3fn


def prepared(fields):
    steps, args = on_hopper(fields)
    assert steps.steps[0].arguments["HEIGHT"] <= 16
    return lambda: steps(args)


MODELS = {
    "llama": ({}, {}),
    "mha-size-80-72": ({"heads": 5, "kv_heads": 5, "head_dim": 80, "value_dim": 72, "page_size": 48}, {}),
    "group-7-size-64": ({"heads": 14, "kv_heads": 2, "head_dim": 64, "index_dtype": torch.int64}, {"sinks": True}),
    "group-12-size-32": ({"heads": 12, "kv_heads": 1, "head_dim": 32, "dtype": torch.float16}, {"softcap": 2.0}),
    "group-16-size-256": ({"heads": 32, "kv_heads": 2, "head_dim": 256, "page_size": 256, "token_major": True}, {}),
    "paired": ({"heads": 28, "kv_heads": 28}, {}),
    "paired-size-40": ({"heads": 56, "kv_heads": 28, "head_dim": 40}, {}),
    "sliding-alibi": ({"alibi": True, "page_size": 8, "strided": True}, {"window_left": 900}),
    "fp8": ({"code": FP8, "page_size": 256}, {}),
    "fp8-size-64-sliding": (
        {"code": FP8, "heads": 24, "kv_heads": 2, "head_dim": 64},
        {"window_left": 300, "sinks": True},
    ),
    "fp8-size-192-128": ({"code": FP8, "heads": 8, "head_dim": 192, "value_dim": 128, "dtype": torch.float16}, {}),
    "int8-size-80-alibi": ({"code": torch.int8, "head_dim": 80, "alibi": True, "page_size": 8}, {"softcap": 2.0}),
    "int8-size-256": ({"code": torch.int8, "heads": 32, "kv_heads": 2, "head_dim": 256, "token_major": True}, {}),
}


@pytest.mark.parametrize("batched", [True, False], ids=["decode", "packed"])
@pytest.mark.parametrize("model", MODELS)
def test_random_batches_match(model, batched):
    """Packed sequences may have no query or, against the hint, many tiles of them."""
    options, changes = map(dict, MODELS[model])
    code, choose = options.pop("code", None), random.Random(model).choice
    if "sinks" in changes:
        changes["sinks"] = torch.randn(options["heads"], device="cuda") + 5
    for size, longest in ((0, 40_000), (3, 200), (20, 3000), (270, 700)):
        q_lens = [1 if batched else choose([0, 1, 1, 2, 19]) for _ in range(size + 1)]
        kv_lens = [choose([0, 1, 63, 128, 129, longest]) for _ in range(size)] + [longest]
        batch = llama_batch([*q_lens[:-1], 1], kv_lens, **options)
        assert_paged_call_matches(prepared, batch, code, batched, **changes, **({} if batched else {"max_q": 1}))


def test_packed_keys_and_dense_caches_match():
    batch = llama_batch([3] * 4, [5000, 0, 333, 2])
    for fields in (packed_fields(batch, max_q=3), dense_fields(batch, rows=[2, 0, 5, 1], pads=[0, 7, 401, 64])):
        batch.out.fill_(torch.nan)
        prepared(fields)()
        assert_matches(batch.out, batch.expected())


@pytest.mark.parametrize("code", [FP8, torch.int8], ids=str)
def test_every_byte_of_a_cache_is_read_exactly(code):
    """A query that has one key gives that key's value, be it tiny or NaN."""
    batch = llama_batch([1], [1], heads=2, kv_heads=2)
    ones = dict.fromkeys(batch.quantise(code), torch.ones(2, device="cuda"))
    codes = torch.arange(256, dtype=torch.uint8, device="cuda").view(2, 128)
    batch.v_paged.view(torch.uint8)[batch.pages[0][0], 0] = codes
    batch.q.zero_()
    prepared(batched_fields(batch, **ones))()
    torch.testing.assert_close(batch.out[0], codes.view(code).bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_queries_beyond_the_range_of_float16_meet_a_cache_of_8_bits_each_at_its_own_scale():
    batch = llama_batch([1, 1], [700, 90], page_size=256)
    scales = batch.quantise(FP8)
    batch.q *= 2.0 ** torch.tensor([-40, 20, 21, 0] * 8, device="cuda")[:, None]
    batch.scale *= 2.0**-20
    prepared(batched_fields(batch, **scales))()
    assert_matches(batch.out, batch.expected())


def test_keys_with_a_scale_of_zero_all_weigh_the_same():
    batch = llama_batch([1, 1], [700, 90], page_size=256)
    scales = batch.quantise(FP8)
    for tensor in (scales["k_scale"], *batch.keys):
        tensor.zero_()
    prepared(batched_fields(batch, **scales))()
    assert_matches(batch.out, batch.expected())


@pytest.mark.parametrize("rising", [True, False])
def test_scores_that_grow_along_the_keys_stay_accurate(rising):
    batch = llama_batch([1], [3000])
    ramp = torch.linspace(0, 1, 3000, device="cuda")[:, None]
    batch.keys[0][..., 0] = 40 * (ramp if rising else 1 - ramp)
    batch.q[..., 0] = torch.logspace(-1, 2, 32, device="cuda")
    prepared(packed_fields(batch, num_splits=1))()
    assert_matches(batch.out, batch.expected())


@pytest.mark.parametrize("code", [None, FP8], ids=str)
def test_wild_indices_stay_inside_the_tensors_and_every_replay_gives_the_same_bits(code):
    batch = llama_batch([1] * 60, [5000, 700, 0, 1500, 2, 90] * 10, page_size=256)
    scales = batch.quantise(code) if code else {}
    fenced = torch.full((62, 1, 32, 128), 7.0, dtype=torch.bfloat16, device="cuda")
    true = {"kv_lens": batch.lens, "table": batch.table}
    wild = {name: torch.randint_like(values, -(2**31), 2**31 - 1) for name, values in true.items()}
    call, graph = prepared(batched_fields(batch, out=fenced[1:-1], **wild, **scales)), torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        call()
    for name, values in true.items():
        wild[name].copy_(values)
    graph.replay()
    first = fenced.clone()
    assert_matches(first[1:-1], batch.expected())
    assert (first[0] == 7).all() and (first[-1] == 7).all()
    for _ in range(300):
        graph.replay()
        assert torch.equal(fenced, first)
