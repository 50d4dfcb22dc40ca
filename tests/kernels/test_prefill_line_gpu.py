"""Hopper's kernel on batches of few queries each, which it shares out along decode's line."""

import random

import pytest
import torch

pytest.importorskip("triton")

from support.prefill import (
    assert_paged_call_matches,
    dense_fields,
    kernel_names,
    llama_batch,
    on_hopper,
    packed_fields,
    paged_fields,
)
from support.reference import assert_matches

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _never_whole_or_in_one_wave(monkeypatch):
    """Most of these batches are small enough for those ways, which have tests of their own."""
    for rule in ("_needs_no_split", "_suits_wave"):
        monkeypatch.setattr(f"infinishim.kernels.attention.prefill.division.{rule}", lambda *_: False)


def prepared(fields):
    steps, args = on_hopper(fields)
    assert kernel_names(steps) == ["attend_hopper", "merge_pieces"] and steps.steps[0].arguments["workers"]
    return lambda: steps(args)


MODELS = {
    "llama": ({}, {}),
    "group-7-size-64": ({"heads": 14, "kv_heads": 2, "head_dim": 64, "index_dtype": torch.int64}, {}),
    "size-256": ({"heads": 16, "kv_heads": 2, "head_dim": 256}, {}),
    "two-sided": ({"heads": 8, "head_dim": 32}, {"window_left": 150, "window_right": 200}),
    "sliding-alibi-sinks": ({"alibi": True, "page_size": 8}, {"window_left": 900, "sinks": True}),
    "fp8-page-256": ({"code": torch.float8_e4m3fn, "page_size": 256}, {}),
    "int8-size-256": ({"code": torch.int8, "heads": 6, "kv_heads": 2, "head_dim": 256, "page_size": 256}, {}),
}


@pytest.mark.parametrize("model", MODELS)
def test_random_batches_match(model):
    options, changes = map(dict, MODELS[model])
    code, choose = options.pop("code", None), random.Random(model).choice
    if "sinks" in changes:
        changes["sinks"] = torch.randn(32, device="cuda") + 5
    # The last sequence is one tile or several, and the batch is beyond one scan of the lengths or not.
    for size, last, prefix in ((15, 3, 9000), (30, 150, 4000), (300, 1, 1500)):
        q_lens = [choose([0, 1, 2, 5]) for _ in range(size)] + [last]
        kv_lens = [max(0, length + choose([-3, 0, 1, 127, 128, 700])) for length in q_lens[:-1]] + [last + prefix]
        assert_paged_call_matches(prepared, llama_batch(q_lens, kv_lens, **options), code, **changes)


@pytest.mark.parametrize("kv_lens", [[2500] * 8, [5000, 0, 333, 6, 2, 64, 1025, 128]], ids=["equal", "ragged"])
def test_packed_keys_and_dense_caches_match(kv_lens):
    batch = llama_batch([6] * 8, kv_lens)
    expected = batch.expected()
    for fields in (packed_fields(batch), dense_fields(batch, rows=[2, 0, 3, 9, 1, 8, 7, 4], pads=[0, 7, 401, 64] * 2)):
        batch.out.fill_(torch.nan)
        prepared(fields)()
        assert_matches(batch.out, expected)


def test_graph_replays_after_lengths_change_and_wild_indices_stay_inside_the_tensors():
    batch = llama_batch([3, 1, 0, 40, 2, 7, 1, 1], [5000, 700, 40, 1500, 2, 90, 1, 300])
    fenced = torch.full((len(batch.q) + 2, 32, 128), 7.0, dtype=torch.bfloat16, device="cuda")
    true = {"cu_q": batch.cu_q, "kv_lens": batch.lens, "table": batch.table}
    wild = {name: torch.randint_like(values, -(2**31), 2**31 - 1) for name, values in true.items()}
    call, graph = prepared(paged_fields(batch, out=fenced[1:-1], **wild)), torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        call()
    for name, values in true.items():
        wild[name].copy_(values)
    graph.replay()
    assert_matches(fenced[1:-1], batch.expected())
    assert (fenced[0] == 7).all() and (fenced[-1] == 7).all()
