"""The three legacy operators give the reference's answer on every route."""

import pytest
import torch

from infinishim import legacy
from infinishim.compat.infini import ops
from infinishim.kernels.attention import chunked
from infinishim.routing import explain
from support import DEVICE
from support.paged import Batch
from support.reference import assert_matches
from support.routes import FLASH, OURS, decode_call, indices, only, prefill_call, run

STEPS = {"decode": (decode_call, [1, 1, 1], [37, 1, 70]), "prefill": (prefill_call, [9, 0, 1, 20], [37, 4, 1, 20])}
LAYOUTS = {
    "float16": {},
    "bfloat16": {"dtype": torch.bfloat16},
    "float32": {"dtype": torch.float32},
    "mha": {"heads": 2},
    "mqa-of-7": {"heads": 7, "kv_heads": 1},
    "alibi": {"alibi": True},
    "page-of-1": {"page_size": 1},
    "page-of-5-token-major-strided": {"page_size": 5, "token_major": True, "strided": True},
    "head-of-20": {"head_dim": 20},
}


@pytest.mark.parametrize("route", OURS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("step", STEPS)
def test_attention_matches_the_reference(step, layout, route):
    call, q_lens, kv_lens = STEPS[step]
    batch = Batch(q_lens, kv_lens, device=DEVICE, **LAYOUTS[layout])
    with only(route):
        assert_matches(run(*call(batch)), batch.expected())


@pytest.mark.parametrize("route", FLASH)
@pytest.mark.parametrize("layout", [{}, {"heads": 2}, {"token_major": True, "strided": True}], ids=str)
@pytest.mark.parametrize("step", STEPS)
def test_real_flash_attention_matches_the_reference(step, layout, route):
    call, q_lens, kv_lens = STEPS[step]
    batch = Batch(q_lens, [10 * length for length in kv_lens], device=DEVICE, page_size=256, **layout)
    with only(route):
        assert_matches(run(*call(batch)), batch.expected())


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "layout",
    [
        {"index_dtype": torch.int64},
        {"index_dtype": torch.uint32},
        {"heads": 16, "kv_heads": 1, "head_dim": 576, "value_dim": 512},
    ],
    ids=["int64", "uint32", "mla"],
)
def test_calls_beyond_the_canonical_contract_run_on_legacy(step, layout):
    call, q_lens, kv_lens = STEPS[step]
    batch = Batch(q_lens, kv_lens, device=DEVICE, **layout)
    function, *args = call(batch)
    assert explain(function, *args).route == "legacy"
    assert_matches(run(function, *args), batch.expected())
    batch.out.fill_(torch.nan)
    assert_matches(run(getattr(legacy, function.__name__), *args), batch.expected())


@pytest.mark.parametrize("route", OURS)
def test_sequences_may_share_pages(route):
    batch = Batch([1, 1], [40, 33], device=DEVICE)
    batch.table[1, :2] = batch.table[0, :2]
    batch.keys[1][:32], batch.values[1][:32] = batch.keys[0][:32], batch.values[0][:32]
    with only(route):
        assert_matches(run(*decode_call(batch)), batch.expected())


@pytest.mark.parametrize("route", OURS)
def test_decode_ignores_keys_beyond_the_table_and_zeroes_negative_lengths(route):
    batch = Batch([1, 1], [32, 0], device=DEVICE)
    batch.table, batch.lens = batch.table[:, :2], indices(99, -3)
    with only(route):
        assert_matches(run(*decode_call(batch)), batch.expected())


def test_last_stride_other_than_one_runs_on_legacy():
    batch = Batch([1, 1], [20, 7], device=DEVICE)
    batch.q = batch.q.repeat_interleave(2, -1)[..., ::2]
    assert [reason.code for reason in explain(*decode_call(batch)).reasons] == ["last-stride"]
    assert_matches(run(*decode_call(batch)), batch.expected())


@pytest.mark.parametrize("alibi", [False, True])
def test_torch_attention_is_right_across_tiles(alibi, monkeypatch):
    for name, size in (("QUERY_TILE", 7), ("KEY_TILE", 24), ("FUSED_KEYS", 50)):
        monkeypatch.setattr(chunked, name, size)
    batch = Batch([30, 1, 25], [70, 90, 10], alibi=alibi, dtype=torch.float32)
    assert_matches(run(*prefill_call(batch)), batch.expected())


@pytest.mark.parametrize("alibi", [False, True])
def test_autocast_does_not_lower_the_precision(alibi):
    batch = Batch([5], [40], dtype=torch.float32, alibi=alibi)
    with torch.autocast("cpu", torch.bfloat16):
        run(*prefill_call(batch))
    assert_matches(batch.out, batch.expected())


@pytest.mark.parametrize("route", OURS)
@pytest.mark.parametrize("call", [decode_call, prefill_call])
def test_empty_batch_does_nothing_and_empty_cache_gives_zeros(call, route):
    empty, keyless = Batch([], [], device=DEVICE), Batch([1, 1], [0, 0], device=DEVICE)
    keyless.k_cache, keyless.v_cache = keyless.k_cache[:0], keyless.v_cache[:0]
    with only(route):
        assert run(*call(empty)).numel() == 0
        assert not run(*call(keyless)).any()


@pytest.mark.parametrize("route", OURS)
@pytest.mark.parametrize("token_major", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_cache_write_is_exact_and_skips_negative_slots_and_extra_rows(dtype, token_major, route):
    batch = Batch([1], [9], page_size=5, dtype=dtype, token_major=token_major, device=DEVICE, unused=7)
    k, v = torch.randn(5, 4, 64).to(DEVICE, dtype).chunk(2, 1)
    expected_k, expected_v = batch.k_cache.clone(), batch.v_cache.clone()
    for token, page, offset in ((0, 3, 4), (2, 0, 0), (3, 1, 2)):
        expected_k[page, :, offset], expected_v[page, :, offset] = k[token], v[token]
    with only(route):
        ops.paged_caching_infinilm(k, v, indices(19, -1, 0, 7, dtype=torch.int64), batch.k_cache, batch.v_cache)
    assert torch.equal(batch.k_cache, expected_k)
    assert torch.equal(batch.v_cache, expected_v)


def test_legacy_call_ignores_autograd_as_upstream_does():
    batch = Batch([1], [9])
    expected = batch.expected()
    batch.q.requires_grad_()
    for _ in range(3):
        assert not run(*decode_call(batch)).requires_grad
    assert_matches(batch.out, expected)


@pytest.mark.parametrize("route", OURS)
def test_tensors_made_under_inference_mode_are_written_from_outside_it(route):
    with torch.inference_mode():
        batch = Batch([1], [3], device=DEVICE)
        slots = batch.table[0, 0] * 16 + indices(0, 1, 2, dtype=torch.int64)
        batch.v_cache.zero_()
    with only(route):
        ops.paged_caching_infinilm(batch.keys[0], batch.values[0], slots, batch.k_cache, batch.v_cache)
        assert_matches(run(*decode_call(batch)), batch.expected())
