"""What only a GPU can show of the prefill kernels: long runs, graphs, streams, huge tensors, compilation."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

from infinishim.dispatch.detect import platform_of
from infinishim.kernels import launch
from infinishim.kernels.attention import alternatives, select
from infinishim.kernels.attention.hopper import trial
from infinishim.kernels.attention.prefill import portable
from infinishim.kernels.launch import TRITON_VERSION
from support.prefill import (
    assert_paged_call_matches,
    attention,
    batched_fields,
    dense_fields,
    kernel_names,
    llama_batch,
    packed_fields,
    paged_fields,
    prepare_prefill,
    suits_hopper,
)
from support.reference import assert_matches

pytestmark = pytest.mark.gpu


@pytest.fixture(params=[prepare_prefill, portable.prepare], ids=["default", "portable"])
def prepare(request):
    """Turns a call's fields into a function that makes the call."""

    def prepare(fields):
        op, args = attention(**fields)
        run = request.param(op, platform_of(op.q.device))
        return lambda: run(args)

    return prepare


MODELS = {
    "llama": ({}, {}),
    "token-major-256": ({"page_size": 256, "token_major": True, "strided": True}, {}),
    "mha-non-causal": ({"heads": 8, "dtype": torch.float16, "page_size": 48}, {"window_right": -1}),
    "group-7-size-64": ({"heads": 14, "kv_heads": 2, "head_dim": 64, "index_dtype": torch.int64}, {}),
    "mqa-size-96-72": ({"heads": 160, "kv_heads": 1, "head_dim": 96, "value_dim": 72}, {}),
    "sliding": ({"dtype": torch.float16, "index_dtype": torch.uint32}, {"window_left": 300}),
    "alibi-page-8": ({"heads": 16, "alibi": True, "page_size": 8}, {}),
    "size-64-page-256": ({"heads": 8, "kv_heads": 2, "head_dim": 64, "page_size": 256}, {}),
    "size-256-page-64": ({"heads": 8, "kv_heads": 2, "head_dim": 256, "page_size": 64}, {}),
    "size-64-alibi-sliding": ({"heads": 6, "kv_heads": 2, "head_dim": 64, "alibi": True}, {"window_left": 2000}),
    "soft-cap": ({"head_dim": 64, "dtype": torch.float16}, {"softcap": 2.0}),
    "size-256": ({"heads": 16, "kv_heads": 2, "head_dim": 256}, {}),
    "size-192-page-256": ({"heads": 6, "kv_heads": 2, "head_dim": 192, "page_size": 256}, {"window_left": 300}),
    "two-sided": ({"heads": 8, "head_dim": 32}, {"window_left": 150, "window_right": 200}),
    "fp8": ({"code": torch.float8_e4m3fn, "heads": 8, "kv_heads": 2}, {}),
    "fp8-size-64-page-256": ({"code": torch.float8_e4m3fn, "head_dim": 64, "page_size": 256}, {"softcap": 2.0}),
    "fp8-size-192-128": (
        {"code": torch.float8_e4m3fn, "heads": 8, "head_dim": 192, "value_dim": 128, "dtype": torch.float16},
        {"window_left": 300},
    ),
    "int8-token-major": ({"code": torch.int8, "page_size": 64, "token_major": True, "dtype": torch.float16}, {}),
    "int8-size-256": ({"code": torch.int8, "heads": 6, "kv_heads": 2, "head_dim": 256, "page_size": 256}, {}),
}


@pytest.mark.parametrize("model", MODELS)
def test_random_batches_match(prepare, model):
    options, changes = map(dict, MODELS[model])
    code = options.pop("code", None)
    choose = random.Random(model).choice
    # In one wave, planned by each of the planners, and too brief for a plan.
    for size, last, prefix in (
        (0, 5, 3000),
        (1, 3, 2000),
        (3, 300, 5000),
        (12, 300, 5000),
        (20, 9, 1500),
        (70, 9, 1100),
        (12, 300, 9),
    ):
        q_lens = [choose([0, 1, 2, 31, 32, 33, 128, 200, 517]) for _ in range(size)] + [last]
        kv_lens = [max(0, length + choose([-40, 0, 0, 1, 127, 128, prefix])) for length in q_lens[:-1]]
        kv_lens.append(last + prefix)
        assert_paged_call_matches(prepare, llama_batch(q_lens, kv_lens, **options), code, **changes)


@pytest.mark.parametrize("model", ["size-64-page-256", "group-7-size-64", "size-64-alibi-sliding"])
def test_long_work_with_small_heads_matches(model):
    """On Hopper, three teams share each tile."""
    options, changes = MODELS[model]
    batch = llama_batch([3000, 1, 70, 2000], [9000, 30_000, 70, 2100], **options)
    op, args = attention(**paged_fields(batch, **changes))
    platform = platform_of(op.q.device)
    steps = select.prepare(op, platform)
    steps(args)
    assert_matches(batch.out, batch.expected(window=(changes.get("window_left", -1), -1)))
    assert not suits_hopper(op, platform) or steps.steps[1].arguments["TEAMS"] == 3


@pytest.mark.parametrize("model", ["llama", "size-64-page-256", "size-256-page-64", "fp8"])
def test_long_turns_that_spill_into_a_second_tile_match(model):
    """On Hopper, that tile's team without rows keeps working. With heads of 64 a third team takes the rows instead."""
    options = dict(MODELS[model][0])
    code, kernels = options.pop("code", None), []

    def prepare(fields):
        op, args = attention(**fields)
        steps = prepare_prefill(op, platform_of(op.q.device))
        kernels.extend(each for each in steps.steps if "TEAMS" in each.arguments)
        return lambda: steps(args)

    assert_paged_call_matches(prepare, llama_batch([33, 48, 40], [40_000, 2100, 900], **options), code, num_splits=1)
    assert all(each.arguments["TEAMS"] == (3 if model == "size-64-page-256" else 2) for each in kernels)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("code", [torch.float8_e4m3fn, torch.int8], ids=str)
def test_every_byte_of_a_cache_is_read_exactly(prepare, code, dtype):
    """A query that has one key gives that key's value, be it tiny or NaN."""
    batch = llama_batch([1], [1], heads=2, kv_heads=2, dtype=dtype)
    ones = dict.fromkeys(batch.quantise(code), torch.ones(2, device="cuda"))
    codes = torch.arange(256, dtype=torch.uint8, device="cuda").view(2, 128)
    batch.v_paged.view(torch.uint8)[batch.pages[0][0], 0] = codes
    batch.q.zero_()
    prepare(paged_fields(batch, batch_invariant=True, **ones))()  # in full tiles; thin ones have their own test
    torch.testing.assert_close(batch.out[0], codes.view(code).to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rising", [True, False])
def test_scores_that_grow_along_the_keys_stay_accurate(prepare, dtype, rising):
    """Random scores soon stop raising a row's maximum. These raise it in every block, by little or by much."""
    batch = llama_batch([100], [1000], dtype=dtype)
    ramp = torch.linspace(0, 1, 1000, device="cuda")[:, None]
    batch.keys[0][..., 0] = 40 * (ramp if rising else 1 - ramp)
    batch.q[..., 0] = torch.logspace(-1, 2, 100, device="cuda")[:, None]
    prepare(packed_fields(batch))()
    assert_matches(batch.out, batch.expected())


def test_hopper_kernel_takes_the_common_case_on_its_own_hardware_only():
    platform = platform_of("cuda:0")
    if platform.capability != (9, 0) or TRITON_VERSION < (3, 6):
        pytest.skip("needs a Hopper GPU and Triton 3.6 or later")

    def kernel(platform, **options):
        op, _ = attention(**paged_fields(llama_batch([90], [90], **options)))
        return select.prepare(op, platform).steps[-1].kernel.__name__

    assert kernel(platform) == "attend_hopper"
    assert kernel(platform, page_size=12) == kernel(platform._replace(vendor="iluvatar")) == "_prefill"


@pytest.mark.parametrize(("queries", "fallback"), [(90, "_prefill"), (1, "attend_stretch")])
@pytest.mark.parametrize("fault", ["", "is off by", "raises ZeroDivisionError"])
def test_on_an_untested_triton_the_hopper_kernel_runs_only_if_it_agrees_with_the_portable_one(
    monkeypatch, fault, queries, fallback
):
    batch, platform = llama_batch([queries], [90], head_dim=64), platform_of("cuda:0")
    op, args = attention(**batched_fields(batch))
    if not suits_hopper(op, platform) or TRITON_VERSION < (3, 6):
        pytest.skip("needs a Hopper GPU and Triton 3.6 or later")
    from infinishim.kernels.attention.hopper import launches

    sound = launches.prepare
    faulty = {
        "": sound,
        "is off by": lambda op, platform: sound(replace(op, scale=op.scale * 2), platform),
        "raises ZeroDivisionError": lambda op, platform: 1 / 0,
    }
    monkeypatch.setattr(launches, "prepare", faulty[fault])
    monkeypatch.setattr(trial, "TRITON_VERSION", (4, 0))
    monkeypatch.setattr(trial, "_faults", {})
    run = select.prepare(op, platform)
    run(args)
    assert_matches(batch.out, batch.expected())
    assert kernel_names(run) == [fallback if fault else "attend_hopper"]
    assert [fault in note.message for note in select.notes(op, platform)] == [True] * bool(fault)


def test_long_packed_keys_match(prepare):
    batch = llama_batch([700, 1, 900], [1500, 333, 900])
    prepare(packed_fields(batch))()
    assert_matches(batch.out, batch.expected())


def test_long_dense_cache_matches(prepare):
    batch = llama_batch([600] * 3, [1500, 333, 600])
    prepare(dense_fields(batch, rows=[2, 0, 3], pads=[0, 7, 401]))()
    assert_matches(batch.out, batch.expected())


def test_thousands_of_sequences_are_each_found(prepare):
    q_lens = [(0, 1, 2, 40)[b % 7 % 4] for b in range(1100)]
    batch = llama_batch(q_lens, [length + 3 for length in q_lens], heads=4, kv_heads=1)
    prepare(packed_fields(batch))()
    assert_matches(batch.out, batch.expected())


def test_call_does_not_sync_and_replays_after_lengths_change(prepare):
    batch = llama_batch([900, 1, 1500, 0], [1000, 700, 1500, 40])
    fields = paged_fields(
        batch,
        cu_q=torch.arange(5, dtype=torch.int32, device="cuda"),
        kv_lens=torch.ones_like(batch.lens),
        table=torch.zeros_like(batch.table),
    )
    call, graph = prepare(fields), torch.cuda.CUDAGraph()
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        call()
    for name, values in (("cu_q", batch.cu_q), ("kv_lens", batch.lens), ("table", batch.table)):
        fields[name].copy_(values)
    for _ in range(2):
        batch.out.fill_(torch.nan)
        graph.replay()
        assert_matches(batch.out, batch.expected())


def test_repeated_calls_on_two_streams_give_the_same_bits(prepare):
    batch = llama_batch([1200, 77, 600, 1000], [1200, 2000, 600, 1100])
    outs = [torch.full_like(batch.out, torch.nan) for _ in range(40)]
    calls = [prepare(paged_fields(batch, out=out)) for out in outs]
    torch.cuda.synchronize()
    for call, stream in zip(calls, itertools.cycle([torch.cuda.Stream(), torch.cuda.Stream()])):
        with torch.cuda.stream(stream):
            call()
    torch.cuda.synchronize()
    assert_matches(outs[0], batch.expected())
    assert all(torch.equal(out, outs[0]) for out in outs)


def test_new_batch_sizes_token_counts_and_table_widths_compile_nothing(prepare, monkeypatch):
    monkeypatch.setattr(launch, "_VARIANTS", {})
    monkeypatch.setattr(alternatives, "_ready", set())
    prepare(paged_fields(llama_batch([5], [5])))
    compiled = len(launch._VARIANTS)
    for q_lens in ([2], [16] * 16, [3, 240], [1] * 33, [1024, 2048], [200] * 9, [1100] + [1] * 20, [1100] + [1] * 70):
        prepare(paged_fields(llama_batch(q_lens, q_lens)))()
    prepare(paged_fields(llama_batch([4] * 20, [3000] + [9] * 19)))()
    assert len(launch._VARIANTS) == compiled


def test_pages_past_two_to_the_31_elements_are_reached(prepare):
    batch = llama_batch([200], [300])
    pool = torch.empty(2**17 + len(batch.k_cache), 2, 8, 16, 128, dtype=torch.bfloat16, device="cuda")
    pool[2**17 :, 0], pool[2**17 :, 1] = batch.k_cache, batch.v_cache
    k, v = pool.transpose(2, 3).unbind(1)
    prepare(paged_fields(batch, k=k, v=v, table=batch.table + 2**17))()
    assert_matches(batch.out, batch.expected())


def test_packed_tokens_past_two_to_the_31_elements_are_reached(prepare):
    batch, start = llama_batch([200], [200], kv_heads=32), 2**19 + 5
    tokens = torch.empty(start + 200, 4, 32, 128, dtype=torch.bfloat16, device="cuda")
    q, k, v, out = tokens.unbind(1)
    q[start:], k[start:], v[start:] = batch.q, batch.keys[0], batch.values[0]
    offsets = batch.cu_q + start
    prepare(packed_fields(batch, q=q, k=k, v=v, out=out, cu_q=offsets, cu_k=offsets))()
    assert_matches(out[start:], batch.expected())


@pytest.mark.parametrize("sizes", [(128, 128), (192, 128), (576, 512)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_iluvatar_profile_with_little_shared_memory_matches(sizes, dtype):
    batch = llama_batch([150, 1], [400, 30], heads=4, kv_heads=1, head_dim=sizes[0], value_dim=sizes[1], dtype=dtype)
    op, args = attention(**paged_fields(batch, kv_lens=None, cu_k=batch.cu_k))
    portable.prepare(op, platform_of(op.q.device)._replace(vendor="iluvatar", shared_memory=64 << 10))(args)
    assert_matches(batch.out, batch.expected())
