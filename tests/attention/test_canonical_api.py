"""Every option of the two FlashAttention functions, against the reference and against the real package."""

import pytest
import torch

from infinishim.canonical import flash_attn_varlen_func, flash_attn_with_kvcache
from infinishim.routing import InvalidCallError, NoProviderError, explain, policy
from support import DEVICE
from support.paged import Batch
from support.reference import assert_matches, attend, rotate
from support.routes import EVERYWHERE, indices, only

PROVIDERS = ["sdpa", "native", pytest.param("fa2", marks=pytest.mark.gpu)]
MASKS = {
    "full": {"causal": False},
    "causal": {"causal": True},
    "causal-window": {"causal": True, "window": (5, -1)},
    "two-sided-window": {"causal": False, "window": (7, 2)},
    "left-window": {"causal": False, "window": (3, -1)},
    "softcap": {"causal": True, "softcap": 1.5},
}


def spelled(options):
    return {"window_size" if name == "window" else name: value for name, value in options.items()}


def randn(*shape):
    return torch.randn(shape).to(DEVICE, torch.float16)


def assert_lse_matches(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("paged", [True, False], ids=["paged", "packed"])
@pytest.mark.parametrize("mask", MASKS)
def test_varlen_matches_the_reference(mask, paged, provider):
    batch = Batch([20, 0, 1, 12], [33, 4, 9, 5], **EVERYWHERE)
    k, v = (batch.k_paged, batch.v_paged) if paged else (torch.cat(batch.keys), torch.cat(batch.values))
    with only(provider):
        out, lse, dropout_mask = flash_attn_varlen_func(
            batch.q, k, v, batch.cu_q, batch.cu_k, 20, 33, block_table=batch.table if paged else None,
            return_attn_probs=True, **spelled(MASKS[mask]),
        )  # fmt: skip
    expected, expected_lse = batch.expected_with_lse(**MASKS[mask])
    assert_matches(out, expected)
    assert_lse_matches(lse, expected_lse)
    assert dropout_mask.numel() == 0


@pytest.mark.parametrize("provider", PROVIDERS)
def test_seqused_k_overrides_the_offsets(provider):
    batch = Batch([3, 2], [20, 9], device=DEVICE)
    k, v = torch.cat(batch.keys), torch.cat(batch.values)
    with only(provider):
        out = flash_attn_varlen_func(
            batch.q, k, v, batch.cu_q, batch.cu_k, 3, 20, causal=True, seqused_k=indices(11, 4), out=batch.out
        )
    batch.keys, batch.values = [k[:11], k[20:24]], [v[:11], v[20:24]]
    assert out is batch.out
    assert_matches(out, batch.expected())


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("mask", MASKS)
def test_kvcache_matches_the_reference(mask, queries, provider):
    batch = Batch([queries] * 3, [30, 2, 11], **EVERYWHERE)
    with only(provider):
        out, lse = flash_attn_with_kvcache(
            batch.q.unflatten(0, (3, queries)), batch.k_paged, batch.v_paged, cache_seqlens=batch.lens,
            block_table=batch.table, return_softmax_lse=True, **spelled(MASKS[mask]),
        )  # fmt: skip
    expected, expected_lse = batch.expected_with_lse(**MASKS[mask])
    assert_matches(out, expected)
    assert_lse_matches(lse, expected_lse.unflatten(1, (3, queries)).transpose(0, 1))


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("length", [None, 9])
def test_dense_cache_takes_one_length_or_none(length, provider):
    q, k, v = randn(2, 1, 4, 64), randn(3, 20, 2, 64), randn(3, 20, 2, 64)
    with only(provider):
        out = flash_attn_with_kvcache(q, k, v, cache_seqlens=length)
    assert_matches(out, torch.stack([attend(q[b], k[b, :length], v[b, :length], scale=0.125)[0] for b in (0, 1)]))


def appending_inputs():
    angles = torch.rand(40, 16).to(DEVICE) * 6
    return {
        "q": randn(2, 3, 4, 64), "k_cache": randn(4, 40, 2, 64), "v_cache": randn(4, 40, 2, 64),
        "k": randn(2, 3, 2, 64), "v": randn(2, 3, 2, 64), "rotary_cos": angles.cos().half(),
        "rotary_sin": angles.sin().half(), "cache_seqlens": indices(21, 6), "cache_batch_idx": indices(3, 1),
        "cache_leftpad": indices(4, 0), "alibi_slopes": torch.rand(2, 4).to(DEVICE),
    }  # fmt: skip


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(("causal", "interleaved"), [(True, True), (False, False)])
def test_appending_with_rotary_rows_padding_and_slopes(causal, interleaved, provider):
    given = appending_inputs()
    q, k_cache, v_cache = (given[name].clone() for name in ("q", "k_cache", "v_cache"))
    with only(provider):
        out = flash_attn_with_kvcache(**given, causal=causal, rotary_interleaved=interleaved)
    for b, (length, row, pad) in enumerate([(21, 3, 4), (6, 1, 0)]):
        cos, sin = (given[name][length : length + 3] for name in ("rotary_cos", "rotary_sin"))
        k_cache[row, length : length + 3] = rotate(given["k"][b], cos, sin, interleaved)
        v_cache[row, length : length + 3] = given["v"][b]
        turned = rotate(q[b], cos[: 3 if causal else 1], sin[: 3 if causal else 1], interleaved)
        seen = k_cache[row, pad : length + 3], v_cache[row, pad : length + 3]
        assert_matches(out[b], attend(turned, *seen, scale=0.125, causal=causal, slopes=given["alibi_slopes"][b])[0])
    assert_matches(given["k_cache"], k_cache.double())
    assert torch.equal(given["v_cache"], v_cache)
    assert torch.equal(given["q"], q)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_appending_crosses_a_page_boundary(provider):
    batch = Batch([4], [258], **EVERYWHERE)
    first, second = batch.pages[0]
    for cache in (batch.k_paged, batch.v_paged):
        cache[first, 254:], cache[second] = torch.nan, torch.nan
    new = batch.keys[0][None, 254:], batch.values[0][None, 254:]
    with only(provider):
        out = flash_attn_with_kvcache(
            batch.q[None], batch.k_paged, batch.v_paged, *new, cache_seqlens=254, block_table=batch.table, causal=True
        )
    assert_matches(out, batch.expected())
    assert torch.equal(batch.k_paged[second, :2], batch.keys[0][256:])


@pytest.mark.gpu
@pytest.mark.parametrize("provider", ["sdpa", "native"])
@pytest.mark.parametrize("mask", MASKS)
def test_agrees_with_the_real_flash_attn(mask, provider):
    with only("fa2"):
        import flash_attn
    ours, options = appending_inputs(), spelled(MASKS[mask])
    theirs = {name: tensor.clone() for name, tensor in ours.items()}
    batch = Batch([20, 1, 12], [33, 9, 15], device=DEVICE, alibi=True)
    packed = batch.q, torch.cat(batch.keys), torch.cat(batch.values), batch.cu_q, batch.cu_k, 20, 33
    with only(provider):
        out = flash_attn_with_kvcache(**ours, **options)
        packed_out = flash_attn_varlen_func(*packed, alibi_slopes=batch.slopes, **options)
    assert_matches(out, flash_attn.flash_attn_with_kvcache(**theirs, **options).double())
    assert_matches(ours["k_cache"], theirs["k_cache"].double())
    assert_matches(
        packed_out, flash_attn.flash_attn_varlen_func(*packed, alibi_slopes=batch.slopes, **options).double()
    )


def test_dropout_is_refused():
    batch = Batch([2], [2])
    with pytest.raises(InvalidCallError, match=r"dropout_p is 0\.1; needs 0"):
        flash_attn_varlen_func(batch.q, batch.keys[0], batch.values[0], batch.cu_q, batch.cu_k, 2, 2, 0.1)


def test_input_that_needs_gradients_is_refused_unless_gradients_are_off():
    q, k = torch.randn(1, 1, 2, 8), torch.randn(1, 5, 2, 8)
    for _ in range(3):
        expected = flash_attn_with_kvcache(q, k, k)
    q.requires_grad_()
    with torch.no_grad():
        for _ in range(3):
            assert torch.equal(flash_attn_with_kvcache(q, k, k), expected)
    with pytest.raises(InvalidCallError, match="q requires grad"):
        flash_attn_with_kvcache(q, k, k)


def test_canonical_call_has_no_legacy_to_fall_back_to():
    q, k = torch.randn(1, 1, 2, 8), torch.randn(1, 5, 2, 8)
    assert explain(flash_attn_with_kvcache, q, k, k).provider == "sdpa"
    with policy(providers=["fa2"]), pytest.raises(NoProviderError, match="q is float32"):
        flash_attn_with_kvcache(q, k, k)
