"""Failures that users of paged attention have reported elsewhere, each on every route."""

import pytest
import torch

from infinishim.canonical import flash_attn_varlen_func, flash_attn_with_kvcache
from infinishim.routing import InvalidCallError, explain, policy
from support import DEVICE
from support.paged import Batch
from support.reference import assert_matches, attend
from support.routes import EVERYWHERE, FLASH, OURS, decode_call, indices, only, prefill_call, run

every_route = pytest.mark.parametrize("route", OURS + FLASH)
every_provider = pytest.mark.parametrize("route", ["sdpa", "native", *FLASH])


@every_route
@pytest.mark.parametrize(("call", "queries"), [(decode_call, 1), (prefill_call, 40)])
def test_page_beyond_two_to_the_31_elements(call, queries, route):
    batch = Batch([queries], [50], **EVERYWHERE)
    far = 2**31 // batch.k_cache.stride(0) + 1
    # On a CPU only the pages that are touched take memory.
    pool = batch.k_cache.new_empty(far + 2, *batch.k_cache.shape[1:])
    pool[far], pool[far + 1] = batch.k_cache[batch.pages[0][0]], batch.v_cache[batch.pages[0][0]]
    batch.k_cache, batch.v_cache, batch.table = pool[:-1], pool[1:], indices([far])
    with only(route):
        assert_matches(run(*call(batch)), batch.expected())


@pytest.mark.parametrize("route", OURS)
@pytest.mark.parametrize("unused", [torch.nan, torch.inf])
@pytest.mark.parametrize(("call", "queries"), [(decode_call, 1), (prefill_call, 5)])
def test_poison_behind_the_last_token_stays_out(call, queries, unused, route):
    batch = Batch([queries], [5], page_size=128, unused=unused, device=DEVICE)
    with only(route):
        assert_matches(run(*call(batch)), batch.expected())


@every_route
def test_empty_row_gives_zeros(route):
    batch = Batch([1] * 4, [7, 3, 9, 0], **EVERYWHERE)
    with only(route):
        assert_matches(run(*decode_call(batch)), batch.expected())
    assert not batch.out[3].any()


@every_route
def test_q_sliced_from_a_fused_projection_and_out_with_heads_in_order(route):
    batch = Batch([1] * 4, [7, 30, 9, 12], heads=8, **EVERYWHERE)
    batch.q = torch.randn(4, 768).to(DEVICE, torch.float16)[:, :512].view(4, 8, 64)
    for call in (decode_call, prefill_call):
        batch.out.fill_(torch.nan)
        with only(route):
            assert_matches(run(*call(batch)), batch.expected())


@every_route
def test_new_queries_see_their_history(route):
    batch = Batch([2], [5], **EVERYWHERE)
    with only(route):
        run(*prefill_call(batch))
    for query, seen in ((0, 4), (1, 5)):
        keys, values = batch.keys[0][:seen], batch.values[0][:seen]
        assert_matches(batch.out[query], attend(batch.q[query, None], keys, values, scale=0.125, causal=False)[0])


@every_provider
def test_packed_single_queries_with_empty_sequences_between(route):
    batch = Batch([0, 1, 0, 1], [0, 3, 0, 5], heads=9, kv_heads=3, **EVERYWHERE)
    with only(route):
        flash_attn_varlen_func(
            batch.q, batch.k_paged, batch.v_paged, batch.cu_q, batch.cu_k, 1, 5, causal=True, block_table=batch.table,
            out=batch.out,
        )  # fmt: skip
    assert_matches(batch.out, batch.expected())


@every_provider
def test_split_keys_fill_every_row(route):
    batch = Batch([1, 1], [1024, 1024], kv_heads=4, **EVERYWHERE)
    with only(route):
        flash_attn_with_kvcache(
            batch.q[:, None], batch.k_paged, batch.v_paged, cache_seqlens=batch.lens, block_table=batch.table,
            num_splits=2, out=batch.out[:, None],
        )  # fmt: skip
    assert_matches(batch.out, batch.expected())


@pytest.mark.parametrize("name", ["table", "lens", "cu_q"])
def test_one_int64_tensor_is_never_read_as_int32(name):
    batch = Batch([2, 3], [9, 20], device=DEVICE)
    setattr(batch, name, getattr(batch, name).long())
    assert_matches(run(*prefill_call(batch)), batch.expected())
    with pytest.raises(InvalidCallError, match="is int64; needs int32"):
        flash_attn_varlen_func(
            batch.q, batch.k_paged, batch.v_paged, batch.cu_q, batch.cu_k, 3, 20, block_table=batch.table,
            seqused_k=batch.lens,
        )  # fmt: skip


def test_second_ranks_slopes_are_applied_and_providers_without_alibi_skipped():
    batch = Batch([1, 1], [30, 9], **EVERYWHERE)
    batch.slopes = (2.0 ** -torch.arange(1, 9, device=DEVICE))[4:]
    with policy(providers=["fa3", "fa4", "native"], finite_cache=True):
        decision = explain(*decode_call(batch))
        assert_matches(run(*decode_call(batch)), batch.expected())
    assert decision.provider == "native"
    assert all("alibi" in [reason.code for reason in decision.refusals[name]] for name in ("fa3", "fa4"))


@every_provider
def test_window_of_four_tokens_is_a_left_bound_of_three(route):
    batch = Batch([1], [10], **EVERYWHERE)
    with only(route):
        out = flash_attn_with_kvcache(
            batch.q[None], batch.k_paged, batch.v_paged, cache_seqlens=batch.lens, block_table=batch.table,
            window_size=(3, 0),
        )  # fmt: skip
    assert_matches(out, attend(batch.q, batch.keys[0][6:], batch.values[0][6:], scale=0.125)[0])
