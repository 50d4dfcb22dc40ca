"""The Ascend adapter, through the real router, on the simulator."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from infinishim.canonical import flash_attn_varlen_func, flash_attn_with_kvcache
from infinishim.canonical.providers.ascend import batches, launch
from infinishim.compat.infini import ops
from infinishim.routing import NoProviderError, explain, policy
from support import cann_simulator
from support.paged import Batch
from support.reference import assert_matches

pytestmark = pytest.mark.filterwarnings("error:infinishim skips provider")

DTYPES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
CAUSAL = pytest.mark.parametrize("causal", [True, False])
HEADS = pytest.mark.parametrize(("heads", "kv_heads"), [(4, 4), (6, 2), (4, 1)])


def batch(q_lens=(130, 20), kv_lens=(130, 300), **options):
    return Batch(q_lens, kv_lens, **{"token_major": True, "unused": 50.0, "page_size": 128, **options})


def decode_args(b):
    return b.q, b.k_cache, b.v_cache, b.table, b.lens, b.slopes, b.scale, b.out


def prefill_args(b):
    return b.q, b.k_cache, b.v_cache, b.table, b.lens, b.cu_q, b.slopes, b.scale, b.out


def paged(b, **options):
    return flash_attn_varlen_func(
        b.q, b.k_paged, b.v_paged, b.cu_q, b.cu_k, max(b.q_lens), max(b.kv_lens), block_table=b.table, out=b.out,
        **{"causal": True, **options},
    )  # fmt: skip


def dense(b, **options):
    k, v = torch.cat(b.keys), torch.cat(b.values)
    return flash_attn_varlen_func(
        b.q, k, v, b.cu_q, b.cu_k, max(b.q_lens), max(b.kv_lens), out=b.out, **{"causal": True, **options}
    )


def decode(b):
    ops.paged_attention_infinilm(*decode_args(b))
    return b.out


@DTYPES
@CAUSAL
@HEADS
@pytest.mark.parametrize("call", [paged, dense])
def test_prefill_matches_the_reference_in_one_call(cann, call, heads, kv_heads, causal, dtype):
    b = batch(heads=heads, kv_heads=kv_heads, dtype=dtype)
    assert_matches(call(b, causal=causal), b.expected(causal=causal))
    assert len(cann) == 1


@DTYPES
@HEADS
def test_decode_matches_the_reference_in_one_call(cann, heads, kv_heads, dtype):
    b = batch([1] * 4, [1, 16, 17, 100], heads=heads, kv_heads=kv_heads, dtype=dtype, page_size=16, head_dim=80)
    assert_matches(decode(b), b.expected())
    assert [call["input_layout"] for call in cann] == ["BNSD"]


def test_cann_gets_the_callers_own_memory_with_the_heads_merged(cann):
    b = batch()
    ops.paged_attention_prefill_infinilm(*prefill_args(b))
    (call,) = cann
    assert call["key"].shape == call["value"].shape == (7, 128, 2 * 64)
    given = call["query"], call["key"], call["value"], call["out"][0]
    assert [t.data_ptr() for t in given] == [t.data_ptr() for t in (b.q, b.k_cache, b.v_cache, b.out)]
    assert_matches(b.out, b.expected())


@pytest.mark.parametrize(("call", "key_list"), [(paged, [130, 300]), (dense, [130, 430])])
def test_paged_lengths_are_per_sequence_and_all_others_cumulative_ends(cann, call, key_list):
    call(batch())
    assert (cann[0]["actual_seq_lengths"], cann[0]["actual_seq_lengths_kv"]) == ([130, 150], key_list)


def _cumulative_paged_lengths(monkeypatch):
    monkeypatch.setattr(batches.Batch, "key_lengths", batches.Batch.key_ends)


def _four_axes(monkeypatch):
    monkeypatch.setattr(launch, "_merge_heads", lambda cache: cache)


MISTAKES = pytest.mark.parametrize("mistake", [_cumulative_paged_lengths, _four_axes])


@MISTAKES
@DTYPES
@CAUSAL
def test_each_known_mistake_fails_the_prefill_test(cann, monkeypatch, mistake, causal, dtype):
    mistake(monkeypatch)
    with pytest.raises((AssertionError, RuntimeWarning), match=r"not close|561002"):
        test_prefill_matches_the_reference_in_one_call(cann, paged, 6, 2, causal, dtype)


@MISTAKES
def test_each_known_mistake_corrupts_silently_where_the_shapes_let_it_through(cann, monkeypatch, mistake):
    b = batch([3, 4], [3, 9], heads=16, kv_heads=16, page_size=16)
    assert_matches(paged(b), b.expected())
    mistake(monkeypatch)
    with pytest.raises(AssertionError, match="not close"):
        assert_matches(paged(b), b.expected())


class HostReads(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("tolist", "item", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__index__"):
            self.seen.append(func.__name__)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("unused", [0.0, torch.nan])
@pytest.mark.parametrize("call", [paged, dense, decode, lambda b: paged(b, seqused_k=b.lens)])
def test_a_call_reads_the_device_once_however_many_length_tensors_it_has(cann, call, unused):
    b = batch([1, 1, 1], [5, 0, 200], unused=unused)
    with HostReads() as reads:
        call(b)
    assert reads.seen == ["tolist"]
    assert_matches(b.out, b.expected())


def test_under_graph_capture_the_call_is_refused_with_nothing_written(cann):
    b = batch([1, 1], [5, 9])
    decode(b)
    b.out.fill_(7)
    torch.npu.is_current_stream_capturing = lambda: True
    with pytest.raises(NoProviderError, match="cannot be captured in a graph: ascend reads the lengths"):
        decode(b)
    assert len(cann) == 1 and (b.out == 7).all()


@pytest.mark.parametrize("strided", [False, True])
def test_padded_query_rows_are_sliced_off_and_left_unwritten(cann, strided):
    b = batch([12, 8, 1], [12, 30, 1], strided=strided)
    b.table, b.lens, b.cu_q = b.table[:2], b.lens[:2], b.cu_q[:3]
    ops.paged_attention_prefill_infinilm(*prefill_args(b))
    assert_matches(b.out[:20], b.expected()[:20])
    assert b.out[20].isnan().all()

    call = {name: value for name, value in cann[0].items() if name not in ("query", "out")}
    with pytest.raises(RuntimeError, match="561002: the last actual_seq_lengths is 20, but T is 21"):
        cann_simulator.torch_npu.npu_fused_infer_attention_score(b.q.contiguous(), **call)


@CAUSAL
@pytest.mark.parametrize("call", [paged, dense])
@pytest.mark.parametrize(
    ("q_lens", "kv_lens"),
    [([0, 1, 0, 1], [0, 3, 0, 5]), ([2, 0, 3], [4, 9, 3]), ([2, 3, 2], [4, 0, 2]), ([3, 9, 2], [3, 4, 7]), ([2], [0])],
    ids=["no queries", "keys but no queries", "no keys", "more queries than keys", "nothing to do"],
)
def test_empty_and_short_sequences_are_answered_without_showing_them_to_cann(cann, call, q_lens, kv_lens, causal):
    b = batch(q_lens, kv_lens)
    assert_matches(call(b, causal=causal), b.expected(causal=causal))


def test_an_empty_decode_row_is_zeros(cann):
    b = batch([1] * 4, [7, 3, 9, 0])
    assert_matches(decode(b), b.expected())
    assert cann[0]["actual_seq_lengths_kv"] == [7, 3, 9]


def test_shared_prefixes_that_outnumber_the_pool_are_split_and_strike_nothing(cann):
    b = batch([1] * 5, [48] * 5, page_size=16)
    b.keys, b.values = b.keys[:1] * 5, b.values[:1] * 5
    pool = [*b.pages[0], *b.pages[1]]
    b.k_cache, b.v_cache = (cache[pool].transpose(1, 2) for cache in (b.k_paged, b.v_paged))
    b.table = torch.tensor([[0, 1, 2]] * 5, dtype=torch.int32)
    assert_matches(decode(b), b.expected())
    assert [len(call["block_table"]) for call in cann] == [2, 2, 1]


def test_a_sequence_that_repeats_one_page_beyond_the_pool_is_answered(cann):
    b = batch([1], [16], page_size=16)
    b.keys, b.values = [b.keys[0].repeat(5, 1, 1)], [b.values[0].repeat(5, 1, 1)]
    b.table, b.lens = b.table[:, :1].repeat(1, 5), b.lens * 5
    assert_matches(decode(b), b.expected())
    assert len(cann) == 1


@pytest.mark.parametrize("unused", [torch.nan, torch.inf])
@pytest.mark.parametrize(("call", "q_lens"), [(decode, [1, 1, 1]), (paged, [5, 9, 4])])
def test_nan_behind_the_last_token_does_not_reach_the_result_or_leave_the_cache(cann, call, q_lens, unused):
    b = batch(q_lens, [5, 128, 200], unused=unused)
    before = b.v_cache.clone()
    assert_matches(call(b), b.expected())
    torch.testing.assert_close(b.v_cache, before, equal_nan=True, rtol=0, atol=0)
    assert [c["key"].data_ptr() == b.k_cache.data_ptr() for c in cann] == [False, True, False]


def test_finite_cache_skips_the_search_for_nan(cann):
    b = batch([1], [5], unused=torch.nan)
    with policy(finite_cache=True):
        assert decode(b).isnan().all()
    assert_matches(decode(b), b.expected())


@CAUSAL
@pytest.mark.parametrize("call", [paged, dense])
def test_calls_beyond_canns_counts_of_queries_and_sequences_are_split(cann, monkeypatch, call, causal):
    monkeypatch.setattr(batches, "MAX_QUERIES", 16)
    monkeypatch.setattr(batches, "MAX_SEQUENCES", 2)
    b = batch([40, 1, 1, 1], [50, 2, 3, 4], page_size=16)
    assert_matches(call(b, causal=causal), b.expected(causal=causal))
    assert [c["actual_seq_lengths"] for c in cann] == [[16], [16], [8, 9], [1, 2]]


def test_a_decode_longer_than_cann_takes_moves_to_sdpa_with_a_warning(cann, monkeypatch):
    monkeypatch.setattr(batches, "MAX_DECODE_KEYS", 100)
    b = batch([1, 1], [5, 101])
    with pytest.warns(RuntimeWarning, match="101 keys; CANN decodes at most 100"):
        assert_matches(decode(b), b.expected())
    assert not cann


def test_a_shape_that_this_release_of_cann_rejects_moves_to_sdpa_with_a_warning(cann, monkeypatch):
    monkeypatch.setattr(cann_simulator, "_split_queries", lambda *_: cann_simulator._require(False, "no TND"))
    b = batch()
    with pytest.warns(RuntimeWarning, match="skips provider ascend: CANN rejects the call.*no TND"):
        assert_matches(paged(b), b.expected())


def test_a_rejection_from_the_task_queue_is_waited_for_once_per_layout(cann, monkeypatch):
    verdicts = [None, RuntimeError("the queued task failed, error code is 561002")]

    def synchronize():
        if error := verdicts.pop(0):
            raise error

    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    monkeypatch.setattr(torch.npu, "synchronize", synchronize, raising=False)
    accepted, rejected = batch([3], [9]), batch([3], [9], head_dim=128)
    for _ in range(2):
        paged(accepted)
    with pytest.warns(RuntimeWarning, match="skips provider ascend: CANN rejects the call"):
        assert_matches(paged(rejected), rejected.expected())


@pytest.mark.parametrize("unused", [50.0, torch.nan])
@pytest.mark.parametrize(("call", "q_lens"), [(paged, [3, 4]), (decode, [1, 1])])
def test_head_major_caches_go_in_as_they_are_even_where_shapes_could_hide_a_swap(cann, call, q_lens, unused):
    b = batch(q_lens, [16, 41], heads=16, kv_heads=16, page_size=16, token_major=False, unused=unused)
    assert_matches(call(b), b.expected())
    assert (cann[0]["key"].data_ptr(), cann[0]["key"].shape) == (b.k_cache.data_ptr(), b.k_cache.shape)
    costs = explain(ops.paged_attention_prefill_infinilm, *prefill_args(b)).costs
    assert not [cost for cost in costs if "temporary" in cost.message]


def test_caches_in_neither_order_or_in_two_are_refused(cann):
    b = batch([3], [9])
    for v_cache in (b.v_cache.contiguous(), b.v_cache.repeat(1, 1, 1, 2)[..., :64]):
        b.v_cache = v_cache
        decision = explain(ops.paged_attention_prefill_infinilm, *prefill_args(b))
        assert {reason.code for reason in decision.refusals["ascend"]} == {"cache-layout"}


@pytest.mark.parametrize(("size", "remedy"), [(32, "to 64"), (80, "to 128"), (256, "another provider")])
def test_remedy_for_a_head_size_never_pads_downwards(size, remedy):
    decision = explain(ops.paged_attention_prefill_infinilm, *prefill_args(batch(head_dim=size)), target="ascend")
    assert [remedy in reason.remedy for reason in decision.reasons] == [True]


def test_dense_keys_with_gaps_are_read_up_to_their_used_lengths(cann):
    b = batch([2, 3], [6, 9])
    dense(b, seqused_k=torch.tensor([4, 9], dtype=torch.int32))
    b.keys[0], b.values[0] = b.keys[0][:4], b.values[0][:4]
    assert_matches(b.out, b.expected())
    assert [call["actual_seq_lengths_kv"] for call in cann] == [[4], [9]]


@pytest.mark.parametrize("uniform", [False, True])
@pytest.mark.parametrize("queries", [1, 3])
def test_batched_queries_and_their_log_sum_exp(cann, queries, uniform):
    b = batch([queries] * 3, [140] * 3 if uniform else [140, 0, 2])
    out, lse = flash_attn_with_kvcache(
        b.q.view(3, queries, 4, 64), b.k_paged, b.v_paged, cache_seqlens=140 if uniform else b.lens,
        block_table=b.table, causal=True, return_softmax_lse=True,
    )  # fmt: skip
    expected, expected_lse = b.expected_with_lse()
    assert_matches(out, expected)
    assert_matches(lse.transpose(0, 1), expected_lse)
    assert cann


def test_strided_q_and_out_go_through_declared_temporaries(cann):
    b = batch([1, 1], [5, 9], strided=True)
    costs = [cost.message for cost in explain(ops.paged_attention_infinilm, *decode_args(b)).costs]
    assert {f"{name} is not contiguous, so it goes through a temporary" for name in ("q", "out")} <= set(costs)
    assert_matches(decode(b), b.expected())
    assert cann


def test_target_ascend_accepts_an_ordinary_call_on_any_machine_and_states_the_sync():
    decision = explain(ops.paged_attention_prefill_infinilm, *prefill_args(batch()), target="ascend")
    assert decision.provider == "ascend"
    assert "host-sync" in [cost.code for cost in decision.costs]


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"dtype": torch.float32}, "dtype"),
        ({"index_dtype": torch.int64}, "index-dtype"),
        ({"page_size": 24}, "block-size"),
        ({"page_size": 2048}, "block-size"),
        ({"head_dim": 192, "heads": 2}, "head-dim"),
        ({"value_dim": 128}, "value-dim"),
        ({"heads": 65, "kv_heads": 1}, "head-count"),
        ({"alibi": True}, "alibi"),
    ],
)
def test_what_cann_cannot_take_is_refused_with_a_reason_and_answered_elsewhere(cann, options, code):
    b = batch([3, 2], [3, 9], **options)
    decision = explain(ops.paged_attention_prefill_infinilm, *prefill_args(b))
    assert {reason.code for reason in decision.refusals["ascend"]} == {code}
    ops.paged_attention_prefill_infinilm(*prefill_args(b))
    assert_matches(b.out, b.expected())
    assert not cann


@pytest.mark.parametrize("options", [{"window_size": (3, 0)}, {"softcap": 5.0}])
def test_a_window_or_softcap_is_never_dropped(cann, options):
    with policy(providers=["ascend"]), pytest.raises(NoProviderError, match=r"\[feature\]"):
        paged(batch(), **options)


def test_a_pool_beyond_32_bit_offsets_is_refused():
    b = batch([1], [5])
    q, _, _, *rest = (arg.to("meta") if torch.is_tensor(arg) else arg for arg in decode_args(b))
    cache = q.new_empty(2**17, 128, 2, 64).transpose(1, 2)
    decision = explain(ops.paged_attention_infinilm, q, cache, cache, *rest, target="ascend")
    assert [reason.code for reason in decision.reasons] == ["pool-size"]
