"""The stand-in's functions against the float64 reference."""

import pytest
import torch

from infinishim.compat import flash_attn
from infinishim.compat.flash_attn import bert_padding
from infinishim.compat.flash_attn.layers.rotary import apply_rotary_emb
from infinishim.routing import InvalidCallError
from support import DEVICE
from support.reference import assert_matches, attend, rotate
from support.routes import indices

LENGTH, HEADS, SIZE = 9, 4, 32


def randn(*shape, **options):
    return torch.randn(*shape, dtype=torch.float16, device=DEVICE, **options)


def varlen(function, packed, *options, **named):
    offsets = indices(0, LENGTH, 2 * LENGTH)
    bounds = (offsets, LENGTH) if len(packed) == 1 else (offsets, offsets, LENGTH, LENGTH)
    return function(*(tensor.flatten(0, 1) for tensor in packed), *bounds, *options, **named)


FORMS = {
    "func": lambda x, *a, **k: flash_attn.flash_attn_func(*x.unbind(2), *a, **k),
    "kvpacked": lambda x, *a, **k: flash_attn.flash_attn_kvpacked_func(x[:, :, 0], x[:, :, 1:], *a, **k),
    "qkvpacked": flash_attn.flash_attn_qkvpacked_func,
    "varlen": lambda x, *a, **k: varlen(flash_attn.flash_attn_varlen_func, x.unbind(2), *a, **k),
    "varlen_kvpacked": lambda x, *a, **k: varlen(
        flash_attn.flash_attn_varlen_kvpacked_func, (x[:, :, 0], x[:, :, 1:]), *a, **k
    ),
    "varlen_qkvpacked": lambda x, *a, **k: varlen(flash_attn.flash_attn_varlen_qkvpacked_func, (x,), *a, **k),
}
WITH_KVCACHE = {**FORMS, "kvcache": lambda x: flash_attn.flash_attn_with_kvcache(*x.unbind(2))}


def expected(qkv, scale=SIZE**-0.5, causal=False, **options):
    results = [attend(*row.detach().unbind(1), scale=scale, causal=causal, **options) for row in qkv]
    return map(torch.stack, zip(*results, strict=True))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_option_arrives_from_its_position(form, causal):
    qkv, slopes = randn(2, LENGTH, 3, HEADS, SIZE), torch.rand(HEADS, device=DEVICE)
    out, lse, mask = FORMS[form](qkv, 0.0, 0.3, causal, (3, 2), 2.0, slopes, True, True)
    want, want_lse = expected(qkv, 0.3, causal, window=(3, 2), softcap=2.0, slopes=slopes)
    assert_matches(out, want)
    want_lse = want_lse.transpose(0, 1).flatten(1) if "varlen" in form else want_lse
    torch.testing.assert_close(lse.double(), want_lse, atol=5e-3, rtol=0)
    assert mask.numel() == 0


def test_fewer_queries_than_keys_are_the_last_tokens():
    q, k, v = randn(1, 3, HEADS, SIZE), randn(1, 7, 2, SIZE), randn(1, 7, 2, SIZE)
    assert_matches(flash_attn.flash_attn_func(q, k, v, causal=True), attend(q[0], k[0], v[0], scale=SIZE**-0.5)[0])


def test_window_and_bounds_may_be_tensors():
    qkv = randn(1, LENGTH, 3, HEADS, SIZE)
    out = flash_attn.flash_attn_varlen_qkvpacked_func(
        qkv[0], indices(0, LENGTH), torch.tensor(LENGTH), window_size=torch.tensor([2, 1])
    )
    assert_matches(out, next(expected(qkv, window=(2, 1))))


@pytest.mark.parametrize("form", FORMS)
def test_strided_features_are_accepted(form):
    qkv = randn(2, LENGTH, 3, HEADS, 2 * SIZE)[..., ::2]
    assert_matches(FORMS[form](qkv), next(expected(qkv)))


@pytest.mark.parametrize("form", FORMS)
def test_dropout_is_an_error(form):
    with pytest.raises(InvalidCallError, match=r"dropout_p is 0\.1; needs 0"):
        FORMS[form](randn(2, LENGTH, 3, HEADS, SIZE), 0.1)


@pytest.mark.parametrize("form", WITH_KVCACHE)
def test_forward_works_under_autograd_and_backward_raises(form):
    qkv = randn(2, LENGTH, 3, HEADS, SIZE, requires_grad=True)
    out = WITH_KVCACHE[form](qkv)
    assert_matches(out.detach(), next(expected(qkv)))
    out += 1
    with pytest.raises(NotImplementedError, match="forward only"):
        (out.sum() + qkv.sum()).backward()


def test_compiled_forward_works_under_autograd_and_backward_raises():
    qkv = randn(2, LENGTH, 3, HEADS, SIZE, requires_grad=True)
    out = torch.compile(flash_attn.flash_attn_qkvpacked_func, backend="aot_eager", fullgraph=True)(qkv)
    assert_matches(out.detach(), next(expected(qkv)))
    with pytest.raises(NotImplementedError, match="forward only"):
        out.sum().backward()


def test_keys_that_need_gradients_reach_the_cache():
    cache, new = randn(2, 1, 8, HEADS, SIZE), randn(3, 1, 1, HEADS, SIZE, requires_grad=True)
    out = flash_attn.flash_attn_with_kvcache(new[0], *cache, new[1], new[2], cache_seqlens=5)
    assert torch.equal(cache[:, :, 5:6], new[1:]) and not cache.requires_grad
    assert_matches(out.detach(), attend(new[0, 0].detach(), *cache[:, 0, :6], scale=SIZE**-0.5)[0])


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        ("func", [(2, 3, 4, 8), (3, 3, 4, 8), (3, 3, 4, 8)], "k has a batch of 3; needs q's 2"),
        ("func", [(3, 4, 8)] * 3, r"q is \(3, 4, 8\); needs \(batch, tokens"),
        ("func", [(2, 3, 4, 8), (2, 3, 3, 8), (2, 3, 3, 8)], "^flash_attn_func: .* KV heads of k$"),
        ("qkvpacked_func", [(2, 3, 2, 4, 8)], r"qkv is \(2, 3, 2, 4, 8\); needs \(batch, tokens, 3,"),
        ("kvpacked_func", [(2, 3, 4, 8), (3, 2, 4, 8)], r"kv is \(3, 2, 4, 8\); needs \(batch, keys, 2,"),
    ],
)
def test_a_wrong_shape_is_named_as_the_caller_knows_it(function, shapes, message):
    with pytest.raises(InvalidCallError, match=message):
        getattr(flash_attn, f"flash_attn_{function}")(*(randn(*shape) for shape in shapes))


def test_unpadding_and_padding_again():
    states, mask = torch.arange(1.0, 9).view(2, 4, 1), torch.tensor([[0, 1, 0, 1], [1, 1, 1, 0]])
    tokens, places, offsets, longest, used = bert_padding.unpad_input(states, mask)
    assert (tokens.flatten().tolist(), offsets.tolist(), longest) == ([2, 4, 5, 6, 7], [0, 2, 5], 3)
    assert offsets.dtype == used.dtype == torch.int32
    assert torch.equal(bert_padding.pad_input(tokens, places, 2, 4), states * mask[..., None])
    _, _, offsets, longest, used = bert_padding.unpad_input(states, mask, torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1]]))
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 2, 6], 4, [2, 3])
    with pytest.raises(InvalidCallError, match=r"the mask is \(2, 3\)"):
        bert_padding.unpad_input(states, mask[:, :3])


def test_unpadding_rows_of_several_sequences():
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    tokens, _, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(
        torch.arange(8).view(2, 4, 1), lengths
    )
    assert (tokens.flatten().tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_rotary_starts_each_sequence_at_its_offset(interleaved, packed):
    x, angles = randn(2, 3, HEADS, SIZE), torch.rand(8, 6, device=DEVICE)
    cos, sin = angles.cos(), angles.sin()
    want = torch.stack([rotate(x[b], cos[at : at + 3], sin[at : at + 3], interleaved) for b, at in enumerate((4, 1))])
    args = x.flatten(0, 1) if packed else x, cos, sin, interleaved
    where = indices(4, 1), indices(0, 3, 6) if packed else None
    assert_matches(apply_rotary_emb(*args, False, *where), want)
    assert apply_rotary_emb(*args, True, *where) is args[0]
    assert_matches(x, want)
