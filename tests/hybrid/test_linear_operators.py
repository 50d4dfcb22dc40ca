"""Results of the torch and Triton implementations. Without a GPU, Triton's interpreter runs the latter."""

import pytest
import torch

from infinishim.compat.infinicore.nn import functional as F
from infinishim.routing import policy
from support.linear import STATEFUL, assert_near, conv_case, decode_cases, delta_case, indices, noise

HALF, BRAIN, FULL = torch.float16, torch.bfloat16, torch.float32


@pytest.fixture(autouse=True, params=["sdpa", "native"])
def _provider(request):
    with policy(providers=[request.param]):
        yield


@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.parametrize(("dtype", "state_dtype"), [(FULL, FULL), (HALF, HALF), (BRAIN, FULL)], ids=str)
def test_one_token_changes_only_the_named_slots(name, dtype, state_dtype):
    decode_cases([0, 5, 0], [7, 5, 2], dtype=dtype, state_dtype=state_dtype)[name].check(getattr(F, name))


@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.parametrize(("reads", "writes"), [([-1, 3, 4], [1, 3, -5]), ([-1, 2], [0, -1])], ids=["some", "all"])
def test_negative_slot_gives_zeros_even_for_nan_input(name, reads, writes):
    case = decode_cases(reads, writes)[name]
    next(iter(case.tensors().values()))[0] = torch.nan
    case.check(getattr(F, name))


@pytest.mark.parametrize("name", STATEFUL)
def test_without_indices_the_state_is_only_read(name):
    case = decode_cases([0, 1], [0, 1], slots=2)[name]
    case.but(initial_state_indices=None, final_state_indices=None).check(getattr(F, name))


@pytest.mark.parametrize("name", STATEFUL)
def test_transposed_pool_and_strided_int64_indices_are_taken_as_views(name):
    case = decode_cases([1, 4], [1, 6])[name]
    pairs = indices([[1, 1], [4, 6]], torch.int64)
    views = {"initial_state_indices": pairs[:, 0], "final_state_indices": pairs[:, 1]}
    case.but(**views, **{case.state_name: case.state.mT.contiguous().mT}).check(getattr(F, name))


@pytest.mark.parametrize("name", STATEFUL)
def test_empty_batch_returns_an_empty_result(name):
    decode_cases([], [])[name].check(getattr(F, name))


PACKED = {
    "unequal": (104, [0, 1, 3, 70, 104], [0, 2, 0, 4], [1, 2, 3, 4]),
    "empty-request-and-padding": (40, [2, 2, 19, 21, 36], [6, 1, -1, 3], [7, 1, 2, 3]),
    "no-tokens": (0, [0, 0], [1], [2]),
}


@pytest.mark.parametrize("layout", PACKED)
def test_packed_convolution_keeps_requests_apart(layout):
    conv_case(1, *PACKED[layout]).check(F.causal_conv1d)


@pytest.mark.parametrize(("layout", "dtype"), [*((name, FULL) for name in PACKED), ("unequal", HALF)], ids=str)
def test_packed_delta_rule_keeps_requests_apart(layout, dtype):
    delta_case(1, *PACKED[layout], dtype=dtype).check(F.chunk_gated_delta_rule)


@pytest.mark.parametrize(("reads", "writes"), [([4, 2], None), (None, [5, 1])], ids=["initial", "final"])
def test_convolution_takes_either_index_alone(reads, writes):
    conv_case(2, 18, None, reads, writes).but(bias=None).check(F.causal_conv1d)


@pytest.mark.parametrize("width", [2, 6])
def test_convolution_of_another_width_on_a_slice_of_a_wider_state(width):
    case = conv_case(2, 3, None, [1, 2], [1, 2], width=width, channels=300)
    wide = noise(9, 300, width)
    oldest = wide[..., 0].clone()
    case.but(conv_state=wide[..., 1:], qkv=case["qkv"].mT.contiguous().mT).check(F.causal_conv1d)
    assert torch.equal(wide[..., 0], oldest)


@pytest.mark.parametrize(("name", "tokens"), [("recurrent_gated_delta_rule", 1), ("chunk_gated_delta_rule", 35)])
def test_odd_sizes_without_normalising(name, tokens):
    case = delta_case(2, tokens, None, [3, 1], [3, 0], geometry=(2, 2, 21, 37))
    case.but(k=case["k"] * 0.2, use_qk_l2norm=False).check(getattr(F, name))


def test_recurrent_step_takes_inputs_without_a_token_axis():
    case = delta_case(2, 1, None, [3, 1], [3, 1])
    case.check(
        lambda q, k, v, **others: F.recurrent_gated_delta_rule(q[:, 0], k[:, 0], v[:, 0], **others),
    )


@pytest.mark.parametrize("dtype", [FULL, HALF], ids=str)
def test_repeated_key_at_full_strength_stays_accurate(dtype):
    case = delta_case(1, 64, [0, 64], [0], [1], dtype=dtype)
    case["k"][:] = case["k"][:, :1].clone()
    case["beta"].fill_(1)
    case["g"].zero_()
    case.check(F.chunk_gated_delta_rule)


def test_zero_keys_and_a_gate_of_minus_infinity_make_no_nan():
    case = delta_case(1, 20, [0, 20], [0], [1], dtype=HALF)
    case["g"][:, 7] = -torch.inf
    case["k"][:, 9] = 0
    case["v"][:, 9] = 1000
    case.check(F.chunk_gated_delta_rule)


def gating_reference(a_log, a, b, dt_bias, beta=1.0, threshold=20.0):
    a_log, a, b, dt_bias = (x.cpu().double() for x in (a_log, a, b, dt_bias))
    return -a_log.exp() * torch.nn.functional.softplus(a + dt_bias, beta, threshold), b.sigmoid()


@pytest.mark.parametrize("dtype", [FULL, BRAIN], ids=str)
@pytest.mark.parametrize("options", [{}, {"beta": 2.0, "threshold": 1.0}, {"threshold": 1e9}], ids=str)
def test_gates_are_accurate_from_tiny_to_huge_inputs(dtype, options):
    a, b = (noise(2, 30, 5, 2, dtype=dtype) * 8).unbind(-1)
    a[0, 0] = 200
    inputs = noise(5), a, b, noise(5, dtype=dtype)
    gates = F.fused_gated_delta_net_gating(*inputs, **options)
    for actual, expected in zip(gates, gating_reference(*inputs, **options), strict=True):
        assert actual.dtype == FULL
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=2e-5, atol=0)


def test_gates_overwrite_a_strided_pair():
    inputs = noise(5), noise(1, 3, 5), noise(1, 3, 5), noise(5)
    both = noise(1, 3, 5, 2)
    F.fused_gated_delta_net_gating(*inputs, out=both.unbind(-1))
    assert_near(both, torch.stack(gating_reference(*inputs), -1), FULL)
