"""The overloads and argument order of the attention stand-ins. The maths has tests of its own."""

import pytest
import torch

from infinishim.compat.infini import ops
from infinishim.routing import InvalidCallError
from support import DEVICE
from support.operators import EXAMPLES, assert_near, blank, randn
from support.paged import Batch
from support.reference import assert_matches, attend

HALF = torch.float16


@pytest.mark.parametrize("by_keyword", [False, True])
def test_kvcache_short_form_sees_the_whole_cache(by_keyword):
    q, (k, v), out = randn(1, 3, 2, 16, dtype=HALF), randn(2, 1, 5, 2, 16, dtype=HALF), blank(1, 3, 2, 16, dtype=HALF)
    if by_keyword:
        ops.flash_attn_with_kvcache(q, k_cache=k, v_cache=v, out=out)
    else:
        ops.FlashAttnWithKvcache(q, k, v, out)(q, k, v, out)
    assert_matches(out, attend(q[0], k[0], v[0], scale=0.25, causal=False)[0])


def test_kvcache_long_form_appends_at_an_integer_length_and_writes_the_lse():
    q, (k, v), out = randn(1, 2, 2, 16, dtype=HALF), randn(2, 1, 2, 2, 16, dtype=HALF), blank(1, 2, 2, 16, dtype=HALF)
    k_cache, v_cache = randn(2, 1, 9, 2, 16, dtype=HALF)
    slopes, lse = randn(2).abs(), blank(1, 2, 2)
    keys, values = torch.cat([k_cache[0, :4], k[0]]), torch.cat([v_cache[0, :4], v[0]])
    ops.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, None, None, 4, None, None, None, slopes, 0.3, True, (3, -1), 2.0, True, 0, True,
        out, lse,
    )  # fmt: skip
    expected, expected_lse = attend(q[0], keys, values, scale=0.3, window=(3, -1), softcap=2.0, slopes=slopes)
    assert k_cache[0, :6].equal(keys)
    assert_matches(out, expected)
    assert_near(lse[0], expected_lse, 2e-3)


@pytest.mark.parametrize("positional", [0, 1, 2, 3])
@pytest.mark.parametrize("index", [8, 16])
def test_varlen_short_form_is_not_causal_however_it_is_spelled(positional, index):
    batch = Batch([2, 3], [4, 3], device=DEVICE)
    tail = {"max_seqlen_q": 3, "max_seqlen_k": 4, "out": batch.out}
    ops.flash_attn_varlen_func(
        batch.q, torch.cat(batch.keys), torch.cat(batch.values), batch.cu_q, batch.cu_k,
        *list(tail.values())[:positional], **dict(list(tail.items())[positional:]), implementation_index=index,
    )  # fmt: skip
    assert_matches(batch.out, batch.expected(causal=False))


def test_varlen_long_form_writes_the_lse():
    batch, lse = Batch([2, 3], [20, 3], device=DEVICE, alibi=True), blank(4, 5)
    ops.flash_attn_varlen_func(
        batch.q, batch.k_paged, batch.v_paged, batch.cu_q, batch.cu_k, batch.slopes, batch.table, 3, 20, 0.0, 0.2,
        False, [5, 1], 0.0, False, True, batch.out, lse, batch.q.new_empty(0),
    )  # fmt: skip
    expected, expected_lse = batch.expected_with_lse(scale=0.2, causal=False, window=(5, 1))
    assert_matches(batch.out, expected)
    assert_near(lse, expected_lse, 2e-3)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("flash_attn_with_kvcache", {"return_softmax_lse": True}, "softmax_lse is None; needs a tensor"),
        ("flash_attn_varlen_func", {"softmax_lse": torch.empty(4, 9)}, "softmax_lse is given; needs None"),
        ("flash_attn_varlen_func", {"s_dmask": torch.empty(2)}, r"s_dmask has shape \(2,\)"),
        ("flash_attn_varlen_func", {"alibi_slopes": 3}, "alibi_slopes is 3; needs a tensor or None"),
        ("flash_attn_varlen_func", {"dropout_p": 0.1}, "dropout_p is 0.1"),
    ],
)
def test_arguments_that_contradict_each_other_are_refused(name, change, message):
    with pytest.raises(InvalidCallError, match=message):
        getattr(ops, name)(**EXAMPLES[name](3).keywords | change)
