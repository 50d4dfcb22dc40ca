"""A call that no contract allows raises, names the argument, and writes nothing."""

import pytest
import torch

from infinishim.canonical import flash_attn_with_kvcache
from infinishim.compat.infini import ops
from infinishim.routing import InvalidCallError, policy
from support.paged import Batch
from support.routes import decode_call, prefill_call, run

SPOILED = [
    ("q", lambda q: q[0], r"q has shape \(4, 64\); needs 3-D"),
    ("q", lambda q: q.double(), "q is float64; needs float16, bfloat16 or float32"),
    ("q", lambda q: q.tolist(), "q is of type list; needs a strided tensor"),
    ("q", lambda q: q.to_sparse(), "q is .*needs a strided tensor"),
    ("q", lambda q: None, "q is None; needs a strided tensor"),
    ("q", lambda q: q[..., :32], "k_cache has shape .* needs 32 in place of 64, as head_dim is 32 in q"),
    ("k_cache", lambda k: k.bfloat16(), "k_cache is bfloat16; needs q's float16"),
    ("v_cache", lambda v: v[1:], "v_cache has shape .* as blocks is"),
    ("table", lambda table: table.to("meta"), "block_tables is on meta; needs q's cpu"),
    ("table", lambda table: table.short(), "block_tables is int16; needs int32, int64 or uint32"),
    ("lens", lambda lens: lens[:1], r"seq_lens has shape \(1,\)"),
    ("lens", lambda lens: lens.float(), "seq_lens is float32"),
    ("slopes", lambda slopes: slopes.half(), "alibi_slopes is float16; needs float32"),
    ("slopes", lambda slopes: slopes[:3], "alibi_slopes has shape"),
    ("scale", lambda scale: "0.1", "scale is '0.1'; needs a number"),
    ("scale", lambda scale: [scale], "scale is of type list; needs a number"),
    ("scale", lambda scale: float("nan"), "scale is nan; needs a finite number"),
    ("out", lambda out: out[:, :2], "out has shape"),
    ("out", lambda out: out[:1].expand(2, -1, -1), "out has an axis of size 2 and stride 0"),
]


@pytest.mark.parametrize("providers", [None, []], ids=["routed", "legacy"])
@pytest.mark.parametrize("call", [decode_call, prefill_call])
@pytest.mark.parametrize(("name", "spoil", "message"), SPOILED)
def test_spoiled_argument_is_named_even_right_after_good_calls(name, spoil, message, call, providers):
    batch = Batch([1, 1], [9, 20], alibi=True)
    with policy(providers=providers):
        for _ in range(3):
            out = run(*call(batch)).fill_(torch.nan)
        setattr(batch, name, spoil(getattr(batch, name)))
        with pytest.raises(InvalidCallError, match=message):
            run(*call(batch))
    assert out.isnan().all()


def test_heads_must_be_a_multiple_of_kv_heads():
    with pytest.raises(InvalidCallError, match="q has 5 heads; needs a multiple of the 2 KV heads of k_cache"):
        run(*decode_call(Batch([1], [4], heads=5)))


def test_missing_out_is_named():
    function, *args = decode_call(Batch([1], [4]))
    with pytest.raises(InvalidCallError, match="paged_attention_infinilm: out is missing"):
        function(*args[:-1])


def test_more_slots_than_rows_writes_nothing():
    batch = Batch([1], [4], unused=0)
    before = batch.k_cache.clone()
    with pytest.raises(InvalidCallError, match="slot_mapping has 5 slots; needs at most the 4 rows of k"):
        ops.paged_caching_infinilm(batch.keys[0], batch.values[0], torch.arange(5), batch.k_cache, batch.v_cache)
    assert torch.equal(batch.k_cache, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"v": None}, "v is None but k is given"),
        ({"cache_seqlens": None}, "cache_seqlens is None; needs the position"),
        ({"cache_seqlens": 10}, "cache_seqlens is 10; needs 0 to 9"),
        ({"cache_seqlens": [3, 3]}, "cache_seqlens is of type list; needs a tensor or an integer"),
        ({"cache_seqlens": torch.tensor([3, 3]).numpy()}, "cache_seqlens is of type ndarray"),
        ({"window_size": (-2, 0)}, r"window_size is \(-2, 0\)"),
        ({"window_size": 3}, "window_size is 3; needs a list of integers"),
        ({"softcap": -1}, "softcap is -1.0"),
        ({"num_splits": -1}, "num_splits is -1"),
        ({"rotary_cos": torch.ones(10, 4)}, "rotary_sin is None but rotary_cos is given"),
        ({"rotary_cos": torch.ones(10, 5), "rotary_sin": torch.ones(10, 5)}, "needs rows of 1 to 4 angles"),
        ({"cache_batch_idx": torch.zeros(2).int(), "block_table": torch.zeros(2, 1).int()}, "one or the other"),
    ],
)
def test_bad_option_leaves_the_cache_unwritten(options, message):
    cache, new = torch.zeros(2, 10, 1, 8), torch.ones(2, 1, 1, 8)
    with pytest.raises(InvalidCallError, match=message):
        flash_attn_with_kvcache(new, cache, cache, **{"k": new, "v": new, "cache_seqlens": 3, **options})
    assert not cache.any()


def test_meta_tensors_are_refused_by_name():
    with pytest.raises(InvalidCallError, match="q is on meta; needs a device that holds values"):
        run(*decode_call(Batch([1], [9], device="meta")))


@pytest.mark.parametrize(("s_dmask", "seen"), [([], "is of type list"), (torch.ones(2), "has shape")])
def test_dropout_mask_that_is_no_empty_tensor_is_named(s_dmask, seen):
    q, offsets = torch.ones(2, 1, 8), torch.tensor([0, 2]).int()
    with pytest.raises(InvalidCallError, match=f"s_dmask {seen}"):
        ops.flash_attn_varlen_func(q, q, q, offsets, offsets, None, None, 2, 2, out=q.clone(), s_dmask=s_dmask)
