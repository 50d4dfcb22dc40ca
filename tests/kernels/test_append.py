"""New keys and values land in the cache, turned by their positions, before attention reads it."""

import pytest
import torch

pytest.importorskip("triton")

from infinishim.dispatch.detect import platform_of
from support import DEVICE
from support.prefill import attention
from support.reference import assert_matches, attend, rotate

HEADS, KV_HEADS, SIZE = 4, 2, 40


def randn(*shape):
    return torch.randn(shape).to(DEVICE, torch.float16)


def indices(values):
    return torch.tensor(values, device=DEVICE)


def run(cache_shape, queries, new, lens, **fields):
    """Runs a call on random tensors. Returns them, with copies of the caches from before."""
    batch = len(lens)
    call = {
        "q": randn(batch, queries, HEADS, SIZE), "out": randn(batch, queries, HEADS, SIZE),
        "k": randn(*cache_shape, KV_HEADS, SIZE), "v": randn(*cache_shape, KV_HEADS, SIZE),
        "k_new": randn(batch, new, KV_HEADS, SIZE), "v_new": randn(batch, new, KV_HEADS, SIZE),
        "kv_lens": indices(lens), "scale": 0.2, **fields,
    }  # fmt: skip
    before = {name: call[name].clone() for name in ("q", "k", "v")}
    op, args = attention(**call)
    op.prepare_triton(platform_of(op.q.device))(args)
    return call, before


def test_new_tokens_cross_a_page_and_nothing_else_changes():
    table = indices([[3, 1], [0, 2]])
    call, expected = run((5, 4), queries=1, new=2, lens=[3, 0], table=table)
    for name in ("k", "v"):
        expected[name][[3, 1, 0, 0], [3, 0, 0, 1]] = call[f"{name}_new"].flatten(0, 1)
        assert torch.equal(call[name], expected[name])
    for b, length in enumerate([5, 2]):
        keys, values = (expected[name][table[b]].flatten(0, 1)[:length] for name in ("k", "v"))
        assert_matches(call["out"][b], attend(call["q"][b], keys, values, scale=0.2)[0])


@pytest.mark.parametrize(("interleaved", "causal", "tokens"), [(True, True, 2), (False, False, 3), (False, True, 33)])
def test_rotary_turns_new_keys_and_queries_but_leaves_q_alone(interleaved, causal, tokens):
    angles = torch.rand(48, 16) * 6
    cos, sin = angles.cos().to(DEVICE, torch.float16), angles.sin().to(DEVICE, torch.float16)
    call, before = run(
        (3, 48), queries=tokens, new=tokens, lens=[7], batch_idx=indices([2]), cos=cos, sin=sin,
        interleaved=interleaved, window_right=0 if causal else -1,
    )  # fmt: skip
    new = slice(7, 7 + tokens)
    assert_matches(call["k"][2, new], rotate(call["k_new"][0], cos[new], sin[new], interleaved))
    assert torch.equal(call["q"], before["q"])
    at = new if causal else [7] * tokens
    q = rotate(call["q"][0], cos[at], sin[at], interleaved)
    keys, values = call["k"][2, : new.stop], torch.cat([before["v"][2, :7], call["v_new"][0]])
    assert_matches(call["out"][0], attend(q, keys, values, scale=0.2, causal=causal)[0])


def test_wild_appends_without_a_slot_are_skipped():
    table = indices([[0], [-1], [2**40], [1]])
    call, expected = run((2, 4), queries=1, new=2, lens=[3, 0, 0, 2**40], table=table)
    for name in ("k", "v"):
        expected[name][0, 3] = call[f"{name}_new"][0, 0]
        assert torch.equal(call[name], expected[name])


def test_wild_position_past_the_rotary_tables_takes_their_last_row():
    cos, sin = randn(2, 8), randn(2, 8)
    call, _ = run((1, 16), queries=1, new=1, lens=[9], cos=cos, sin=sin)
    assert_matches(call["k"][0, 9], rotate(call["k_new"][0], cos[1:], sin[1:], True))
