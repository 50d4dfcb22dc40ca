import functools

import pytest
import torch
from torch.nn import functional

from infinishim.compat.infini import ops
from infinishim.routing import InvalidCallError, explain, policy
from support import DEVICE
from support import operators as reference
from support.operators import assert_near, blank, randn, spread

F64, F32, F16, BF16 = FLOATS = torch.float64, torch.float32, torch.float16, torch.bfloat16
INTEGERS = torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8
ANY_DTYPE = (*FLOATS, *INTEGERS, torch.uint16, torch.uint32, torch.uint64, torch.bool)

# Options, the definition, and upstream's tightest tolerance for float32.
POINTWISE = {
    "gelu": (["none"], reference.gelu, 1e-5),
    "gelu_infinilm": (["none"], reference.gelu, 1e-5),
    "gelutanh_infinilm": ([], reference.gelu_tanh, 1e-5),
    "relu_infinilm": ([], reference.relu, 0),
    "sigmoid_infinilm": ([], reference.sigmoid, 1e-7),
}
ROWWISE = {
    "softmax_infinilm": ([-2, None], functools.partial(reference.softmax, dim=-2), 1e-5),
    "scaled_softmax_infinilm": ([-1.5], lambda x: reference.softmax(-1.5 * x), 1e-5),
    "causal_softmax_infinilm": ([], reference.causal_softmax, 1e-5),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", POINTWISE | ROWWISE)
def test_any_strides_and_in_place_meet_upstreams_tolerance(name, dtype):
    options, definition, single = (POINTWISE | ROWWISE)[name]
    x = randn(13, 70, dtype=dtype)
    sources = [x, spread(x), x[:1].expand(x.shape), x.T.contiguous().T]
    outputs = [torch.zeros_like(x), spread(x), torch.zeros_like(x.T.contiguous()).T, x.repeat(1, 2)[:, :70]]
    pairs = [(source, out) for source in sources for out in outputs] + [(same, same) for same in (spread(x), x)]
    for source, out in pairs:
        expected = definition(source.double())
        getattr(ops, name)(source, *options, out.zero_() if out is not source else out)
        assert_near(out, expected, {F64: 1e-12, F32: single, F16: 1e-3, BF16: 5e-3}[dtype])


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
@pytest.mark.parametrize("name", POINTWISE)
def test_scalars_and_empty_tensors_are_accepted(name, shape):
    options, definition, _ = POINTWISE[name]
    x, out = randn(*shape), blank(*shape)
    getattr(ops, name)(x, *options, out)
    assert_near(out, definition(x.double()), 1e-5)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_relu_keeps_nan_and_signs_zeros_as_torch_does(dtype):
    x = torch.tensor([torch.nan, -0.0, 0.0, -torch.inf, torch.inf, -1] * 11).to(DEVICE, dtype)
    for out in (torch.ones_like(x), spread(x)):
        ops.relu(x, out)
        torch.testing.assert_close(out, x.relu(), rtol=0, atol=0, equal_nan=True)
        assert out.signbit()[~x.isnan()].equal(x.relu().signbit()[~x.isnan()])


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_relu_takes_integers(dtype):
    x = torch.arange(-3, 4).to(DEVICE, dtype)
    out = torch.ones_like(x)
    ops.relu(x, out)
    assert out.tolist() == [max(value, 0) for value in x.tolist()]


@pytest.mark.parametrize("views", [lambda x: (x, x.T), lambda x: (x[:-1], x[1:]), lambda x: (x[0].expand(9, 9), x)])
def test_overlapping_relu_reads_before_it_writes(views):
    x, out = views(randn(9, 9))
    expected = reference.relu(x)
    with pytest.warns(RuntimeWarning, match="out overlaps input"):
        ops.relu(x, out)
    assert out.equal(expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_silu_and_mul_rounds_once(dtype):
    x = randn(3, 5, 66, dtype=dtype)
    for layout in (torch.clone, spread):
        out = layout(blank(3, 5, 33, dtype=dtype))
        ops.silu_and_mul(layout(x), out)
        assert_near(out, reference.silu_and_mul(x.double()), torch.finfo(dtype).eps * 0.5 + 3e-7, 1e-7)


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize("shape", [(2,), (5, 1200), (2, 3, 14), (1, 2, 1, 48)])
def test_silu_and_mul_kernel_takes_any_rows_and_writes_nothing_else(shape, dtype):
    x, width = 4 * randn(*shape, dtype=dtype), shape[-1] // 2
    for source in (x, spread(x), x.repeat(*[1] * (x.ndim - 1), 2)[..., : 2 * width]):
        whole = torch.zeros_like(x)
        with policy(providers=["native"]):
            ops.silu_and_mul(source, whole[..., :width])
        assert_near(whole[..., :width], reference.silu_and_mul(x.double()), torch.finfo(dtype).eps * 0.5 + 3e-7, 1e-7)
        assert not whole[..., width:].any()


def test_silu_and_mul_leaves_to_torch_what_is_not_rows():
    x, out = randn(3, 4, 8).transpose(0, 1), blank(4, 3, 4)
    with policy(providers=["native", "sdpa"]):
        assert explain(ops.silu_and_mul, x, out).provider == "sdpa"
        assert explain(ops.silu_and_mul, x.contiguous(), out).provider == "native"


def test_softmax_casts_to_the_dtype_of_out_when_asked():
    x, out = randn(4, 5, dtype=F16), blank(4, 5)
    ops.softmax(x, 1, F32, out)
    assert_near(out, reference.softmax(x.double()), 1e-6)


def test_causal_softmax_ignores_what_masked_scores_hold():
    x, out = randn(2, 3, 5), blank(2, 3, 5)
    expected = reference.causal_softmax(x.double())
    ops.causal_softmax(x.masked_fill(expected == 0, torch.nan), out)
    assert_near(out, expected, 1e-6)


@pytest.mark.parametrize("dtype", ANY_DTYPE, ids=str)
def test_copies_and_fills_are_exact_in_any_dtype(dtype):
    x = torch.arange(6).view(2, 3).to(dtype).to(DEVICE)
    out = spread(blank(2, 3, dtype=dtype))
    ops.rearrange_infinilm(x, out)
    assert out.tolist() == x.tolist()
    ops.copy(x[1], True, out)
    assert out.tolist() == [x[1].tolist()] * 2
    ops.fill(x, 2.5, out)
    assert out.tolist() == [[2.5 if dtype in FLOATS else True if dtype == torch.bool else 2] * 3] * 2
    ops.zeros_infinilm(out, out)
    assert out.tolist() == [[0] * 3] * 2


def test_fill_rounds_like_a_cast():
    out = blank(2, dtype=F16)
    for value, expected in ((1e9, "inf"), (-0.0, "-0.0"), (3, "3.0")):
        ops.fill(out, value, out)
        assert str(out[1].item()) == expected


def test_conv_takes_padding_first_and_convolution_takes_stride_first():
    # Either order gives three outputs here, so a swap would raise no error.
    x, weight = torch.arange(1.0, 4.0, device=DEVICE).view(1, 1, 3), torch.ones(1, 1, 1, device=DEVICE)
    legacy, canonical = blank(1, 1, 3), blank(1, 1, 3)
    ops.conv_infinilm(x, weight, None, [2], [3], [1], 1, legacy)
    ops.convolution(x, weight, None, [2], [1], [1], False, [0], 1, canonical)
    assert legacy.flatten().tolist() == canonical.flatten().tolist() == [0, 2, 0]
    with pytest.raises(InvalidCallError, match=r"needs \(1, 1, 5\) for stride \(2,\), padding \(3,\)"):
        ops.convolution(x, weight, None, [2], [3], [1], False, [0], 1, canonical)


@pytest.mark.parametrize(("dtype", "rtol", "atol"), [(F32, 1e-5, 1e-8), (F16, 1e-3, 1e-6), (BF16, 5e-3, 1e-6)])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_convolution_accumulates_in_float32_even_if_tf32_is_allowed(axes, dtype, rtol, atol):
    x, weight, bias = (
        spread(randn(*shape).mul(0.01).to(dtype)) for shape in ((2, 16, *[7] * axes), (16, 8, *[2] * axes), (16,))
    )
    stride, padding, dilation = [2, 1, 3][:axes], [1, 2, 0][:axes], [2, 1, 1][:axes]
    definition = getattr(functional, f"conv{axes}d")
    expected = definition(*(t.double().cpu() for t in (x, weight, bias)), stride, padding, dilation, 2)
    out = spread(blank(*expected.shape, dtype=dtype))
    ops.conv_infinilm(x, weight, bias, padding, stride, dilation, 2, out)  # torch allows cuDNN TF32 by default
    assert_near(out, expected, rtol, atol)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, out: ops.gelu_infinilm(x, "tanh", out), "approximate is 'tanh'"),
        (lambda x, out: ops.gelu(x, "", out), "approximate is ''"),
        (lambda x, out: ops.sigmoid(x[:1], out), r"shape of out is \(3, 2\); needs \(1, 2\)"),
        (lambda x, out: ops.relu(x, out[:1].expand(3, 2)), "stride 0"),
        (lambda x, out: ops.rearrange_infinilm(x[0], out), "shape of out"),
        (lambda x, out: ops.copy(x[:2], False, out), "needs to broadcast"),
        (lambda x, out: ops.softmax(x, 2, None, out), "dim is 2; needs -2 to 1"),
        (lambda x, out: ops.softmax(x, 0, F16, out), "dtype is float16"),
        (lambda x, out: ops.softmax(x, 0), "out is missing"),
        (lambda x, out: ops.scaled_softmax(x, torch.inf, out), "scale is inf"),
        (lambda x, out: ops.causal_softmax(x, out), "queries <= keys"),
        (lambda x, out: ops.silu_and_mul(x.T, out), "even size"),
        (lambda x, out: ops.conv_infinilm(x[None], x[None], None, [0], [0], [1], 1, out[None]), r"stride is \(0,\)"),
        (lambda x, out: ops.convolution(x[None], x[None], None, [1], [0], [1], True, [0], 1, out), "transposed"),
    ],
)
def test_bad_argument_is_named_and_nothing_is_written(call, message):
    out = blank(3, 2)
    with pytest.raises(InvalidCallError, match=message):
        call(randn(3, 2), out)
    assert out.equal(blank(3, 2))


def test_inputs_that_need_gradients_are_detached():
    x, out = randn(3).requires_grad_(), blank(3)
    ops.sigmoid(x, out)
    assert not out.requires_grad
    assert_near(out, reference.sigmoid(x.detach()), 1e-6)
