"""The linear-attention operators as routed calls: errors, checks, verification, providers and compiling."""

import dataclasses
import sys
import types

import pytest
import torch

from infinishim.canonical import selection
from infinishim.canonical.providers import registry
from infinishim.compat.infinicore.nn import functional as F
from infinishim.core.platform import H100
from infinishim.core.policy import Policy
from infinishim.dispatch.comparing.compact_copy import CompactCopy
from infinishim.kernels.linear import CausalConv
from infinishim.routing import InvalidCallError, VerificationError, explain, policy
from infinishim.routing.operators.linear import CAUSAL_CONV1D, CHUNK_GATED_DELTA_RULE
from support import DEVICE
from support.linear import STATEFUL, Case, conv_case, decode_cases, delta_case, indices, noise

CONV, RECURRENT, CHUNK = STATEFUL


def packed(name, **options):
    if name == RECURRENT:
        return delta_case(2, 1, None, [0, 2], [1, 2], **options)
    return (conv_case if name == CONV else delta_case)(1, 9, [0, 4, 9], [0, 2], [1, 2], **options)


def assert_rejected(name, case, message):
    before = case.state.clone()
    with pytest.raises(InvalidCallError, match=message):
        getattr(F, name)(**case.arguments)
    assert torch.equal(case.state, before)
    packed(name).check(getattr(F, name))


INVALID = [
    (CONV, "conv_state", lambda x: x.mT, "conv_state has shape"),
    (CONV, "conv_state", lambda x: x.half(), "conv_state is float16; needs float32"),
    (CONV, "conv_state", lambda x: x[:1].expand_as(x), "conv_state has an axis of size 9 and stride 0"),
    (CONV, "weight", lambda x: x[..., 1:], "weight has shape"),
    (CONV, "qkv", lambda x: x.expand(2, -1, -1), "batch size of qkv is 2; needs 1 with cu_seqlens"),
    (CONV, "cu_seqlens", lambda x: x[:2], "initial_state_indices has shape"),
    (CONV, "final_state_indices", lambda x: x.float(), "final_state_indices is float32; needs int32 or int64"),
    (CHUNK, "initial_state", lambda x: x.mT, "initial_state has shape .* value_dim is 24 in v"),
    (CHUNK, "final_state_indices", lambda x: None, "final_state_indices is None .* both or neither"),
    (CHUNK, "chunk_size", lambda x: 0, "chunk_size is 0"),
    (RECURRENT, "initial_state_indices", lambda x: None, "initial_state_indices is None"),
    (RECURRENT, "k", lambda x: x.half(), "k is float16; needs q's float32"),
    (RECURRENT, "g", lambda x: x[..., :2], "g has shape"),
]


@pytest.mark.parametrize(("name", "argument", "spoil", "message"), INVALID)
def test_invalid_argument_is_named_and_nothing_is_written(name, argument, spoil, message):
    case = packed(name)
    assert_rejected(name, case.but(**{argument: spoil(case.arguments.get(argument))}), message)


def test_calls_that_no_shape_check_would_catch_are_rejected():
    assert_rejected(CHUNK, packed(CHUNK, geometry=(2, 3, 8, 8)), "heads in v is 3; needs a multiple of k's 2")
    assert_rejected(CHUNK, packed(CHUNK, geometry=(1, 1, 257, 8)), "head size of k is 257")
    assert_rejected(RECURRENT, delta_case(1, 2, None, [0], [0]), "tokens in q is 2; needs 1")
    assert_rejected(CONV, conv_case(2, 1), "slots in conv_state is 9; needs one for each of the 2 requests")


@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.parametrize("argument", ["initial_state_indices", "final_state_indices"])
def test_slot_past_the_pool_is_an_error_on_a_cpu_or_in_checked_mode(name, argument):
    with policy(check=DEVICE != "cpu"):
        case = packed(name).but(**{argument: indices([1, 9])})
        assert_rejected(name, case, rf"sequence 1: {argument}\[1\] is 9; needs one of the 9 slots")


@pytest.mark.parametrize(
    ("argument", "values", "message"),
    [
        ("cu_seqlens", [0, 5, 4], r"sequence 1: cu_seqlens\[2\] is 4; needs 5 to 9"),
        ("cu_seqlens", [0, 4, 10], r"sequence 1: cu_seqlens\[2\] is 10"),
        ("cu_seqlens", [-1, 4, 9], r"sequence 0: cu_seqlens\[0\] is -1"),
        ("final_state_indices", [5, 5], r"final_state_indices\[0\] is 5; .* sequence 1 writes"),
        ("final_state_indices", [2, 3], r"final_state_indices\[0\] is 2; .* sequence 1 reads"),
    ],
)
def test_checked_mode_names_bad_offsets_and_races(argument, values, message):
    with policy(check=True):
        assert_rejected(CHUNK, packed(CHUNK).but(**{argument: indices(values)}), message)


def test_checked_mode_allows_a_shared_initial_slot_and_ignores_skipped_requests():
    with policy(check=True):
        decode_cases([0, 0, -1], [1, 2, 2])[CONV].check(F.causal_conv1d)


@pytest.mark.parametrize("name", STATEFUL)
def test_verification_agrees_and_applies_the_write_once(name):
    with policy(verify=1.0, on_mismatch="raise"):
        packed(name, dtype=torch.bfloat16, state_dtype=torch.float32).check(getattr(F, name))


def test_verification_catches_a_state_that_is_never_written(monkeypatch):
    def forgetful(op, platform, prepare=CausalConv.prepare_torch):
        run = prepare(op, platform)
        return lambda args: run([args[0], args[1].clone(), *args[2:]])

    monkeypatch.setattr(CausalConv, "prepare_torch", forgetful)
    case = conv_case(1, 2, None, [0], [1], channels=7)  # a size of its own, so that no other test meets the plan
    with policy(providers=["sdpa"], verify=1.0, on_mismatch="raise"), pytest.raises(VerificationError, match="state"):
        F.causal_conv1d(**case.arguments)


def test_verification_copies_only_the_touched_slots_when_rows_name_the_initial_ones():
    case = conv_case(2, 3, None, None, [7, 5])
    args = *(case[name] for name in ("qkv", "conv_state", "weight", "bias")), None, None, indices([7, 5]), case["qkv"]
    copies = CompactCopy(CAUSAL_CONV1D.operator.describe(args)[1], args).copy_of(args)
    assert torch.equal(copies[1], case.state[[0, 1, 5, 7]])
    with policy(verify=1.0, on_mismatch="raise"):
        case.check(F.causal_conv1d)


def test_plain_torch_carries_a_long_prompt_exactly_under_autocast():
    case = delta_case(1, 2200, [0, 30, 2200], [0, 2], [1, 2], geometry=(1, 1, 4, 6))
    with policy(providers=["sdpa"]), torch.autocast(DEVICE, torch.bfloat16):
        case.check(F.chunk_gated_delta_rule)


@pytest.mark.parametrize("target", [*registry.BUILT_IN, "infiniops"])
def test_every_target_has_a_provider_for_every_operator(target):
    for name in STATEFUL:
        assert explain(getattr(F, name), target=target, **packed(name, dtype=torch.half).arguments).provider


def test_one_graph_holds_all_four_operators_and_their_writes():
    def layer(gates, conv, step, chunk):
        g, beta = F.fused_gated_delta_net_gating(*gates)
        stepped = F.recurrent_gated_delta_rule(**{**step, "g": g, "beta": beta})
        return F.causal_conv1d(**conv), stepped, F.chunk_gated_delta_rule(**chunk)

    gates = noise(3), noise(2, 1, 3), noise(2, 1, 3), noise(3)
    cases = [packed(name) for name in STATEFUL]
    twins = [case.but(**{case.state_name: case.state.clone()}) for case in cases]
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")(gates, *(c.arguments for c in cases))
    torch.testing.assert_close(compiled, layer(gates, *(twin.arguments for twin in twins)), rtol=0, atol=0)
    assert all(torch.equal(case.state, twin.state) for case, twin in zip(cases, twins, strict=True))


@pytest.fixture
def simulated_fla(monkeypatch):
    """A simulator of fla-core's chunked operator, as documented, and with 0.6.0's memory of offsets by identity."""
    remembered = []

    def chunk_gated_delta_rule(q, k, v, *, state_v_first, output_final_state, use_qk_l2norm_in_kernel, **others):
        assert state_v_first
        remembered.append((others["cu_seqlens"], others["cu_seqlens"].clone()))
        others["cu_seqlens"] = next(values for seen, values in remembered if seen is others["cu_seqlens"])
        own = indices(list(range(len(others["initial_state"]))))
        slots = {"initial_state_indices": own, "final_state_indices": own}
        out, finals = Case(
            {"q": q, "k": k, "v": v, "use_qk_l2norm": use_qk_l2norm_in_kernel} | others | slots
        ).expected()
        out[:, others["cu_seqlens"][-1] :] = torch.nan
        return out.to(v), torch.stack(list(finals.values())).to(DEVICE, torch.float32) if output_final_state else None

    module = types.SimpleNamespace(__version__="0.6.2", chunk_gated_delta_rule=chunk_gated_delta_rule)
    for name in ("fla", "fla.ops.gated_delta_rule"):
        monkeypatch.setitem(sys.modules, name, module)
    registry.forget()
    yield
    registry.forget()


def chunk_call(q, k, v, g, beta, initial_state, use_qk_l2norm, cu_seqlens, **slots):
    """The route's arguments, and their operation."""
    args = q, k, v, g, beta, initial_state, cu_seqlens, *slots.values(), use_qk_l2norm, 64, v.new_empty(v.shape)
    return args, CHUNK_GATED_DELTA_RULE.operator.describe(args)[1]


def test_fla_provider_gathers_scatters_and_blanks_skipped_tokens(simulated_fla):
    def through_fla(**arguments):
        args, op = chunk_call(**arguments)
        registry.provider("fla").implementation_of(op).prepare(op, H100)(args)
        return args[-1]

    case = delta_case(1, 12, [0, 4, 6, 10], [0, -1, 2], [1, 5, 2], dtype=torch.half)
    case.check(through_fla)
    case.arguments["cu_seqlens"].copy_(indices([0, 1, 3, 12]))  # as an engine refills its buffer
    case.check(through_fla)


def test_fla_has_its_own_rule_for_the_key_size():
    _, op = chunk_call(**packed(CHUNK, dtype=torch.half).arguments)
    fla = registry.provider("fla").implementation_of(op)
    for size, codes in ((256, []), (257, ["head-dim"])):
        wide = dataclasses.replace(op, k=op.k._replace(shape=(*op.k.shape[:-1], size)))
        assert [reason.code for reason in fla.objections(wide, H100)] == codes


def test_installed_fla_ranks_behind_native_and_ahead_of_plain_torch(simulated_fla):
    _, op = chunk_call(**packed(CHUNK, dtype=torch.half).arguments)
    chosen = [selection.select(op, H100, Policy(), struck).choice.decision for struck in ({}, {"native": ()})]
    assert [decision.provider for decision in chosen] == ["native", "fla"]
    assert [cost.code for cost in chosen[1].costs] == ["copy", "host-sync"]
