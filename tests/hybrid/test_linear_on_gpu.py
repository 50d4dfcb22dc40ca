import contextlib

import pytest
import torch

from infinishim.compat.infinicore.nn import functional as F
from infinishim.routing import explain, policy
from support.linear import STATEFUL, conv_case, decode_cases, delta_case, indices, noise

pytestmark = pytest.mark.gpu

BRAIN = torch.bfloat16
QWEN = (16, 32, 128, 128)
PREFILL = {"causal_conv1d": conv_case, "chunk_gated_delta_rule": delta_case}


def case_of(name):
    if name in PREFILL:
        return PREFILL[name](1, 150, [0, 70, 71, 150], [0, 2, 3], [1, 2, 3])
    return decode_cases([0, 2, 3], [1, 2, 3])[name]


@contextlib.contextmanager
def syncs_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", STATEFUL)
def test_default_route_is_native_and_neither_copies_nor_syncs(name):
    case, operator = case_of(name), getattr(F, name)
    decision = explain(operator, **case.arguments)
    assert (decision.provider, decision.costs) == ("native", ())

    def without_sync(**arguments):
        with syncs_forbidden():
            return operator(**arguments)

    case.check(without_sync)


@pytest.mark.parametrize(
    ("name", "provider"), [*((name, "native") for name in STATEFUL), *((name, "sdpa") for name in STATEFUL[:2])]
)
def test_graph_replay_follows_new_slots_and_offsets(name, provider):
    case, operator, graph = case_of(name), getattr(F, name), torch.cuda.CUDAGraph()
    with policy(providers=[provider]):
        operator(**case.arguments)
        with torch.cuda.graph(graph):
            out = operator(**case.arguments)
    for offsets, reads, writes in [([0, 3, 140, 149], [8, 4, 5], [8, 4, 6]), ([0, 9, 9, 150], [6, 1, -1], [6, 0, 2])]:
        case["initial_state_indices"].copy_(indices(reads))
        case["final_state_indices"].copy_(indices(writes))
        if name in PREFILL:
            case["cu_seqlens"].copy_(indices(offsets))
        case.check(lambda **arguments: graph.replay() or out)


def test_gates_replay_in_a_graph():
    inputs, graph = (noise(5), noise(4, 1, 5), noise(4, 1, 5), noise(5)), torch.cuda.CUDAGraph()
    F.fused_gated_delta_net_gating(*inputs)
    with torch.cuda.graph(graph):
        _, beta = F.fused_gated_delta_net_gating(*inputs)
    inputs[2].normal_()
    graph.replay()
    torch.testing.assert_close(beta, inputs[2].sigmoid())


@pytest.mark.parametrize("provider", ["native", "sdpa"])
@pytest.mark.parametrize("name", STATEFUL)
def test_wild_slots_are_skipped_with_zeros(name, provider):
    case = decode_cases([0] * 6, [0] * 6)[name]
    # 2**32 + 1 would name slot 1 if it were cut to 32 bits.
    reads = indices([9, 1, 2**32 + 1, 2, -(2**63), 4], torch.int64)
    writes = indices([0, 2**31 - 1, 3, 2**63 - 1, 5, 4], torch.int64)
    with policy(providers=[provider]):
        case.but(initial_state_indices=reads, final_state_indices=writes).check(getattr(F, name))


@pytest.mark.parametrize("name", PREFILL)
@pytest.mark.parametrize("offsets", [[0, 2**31 - 1, 5, 150], [-(2**31), 90, 20, 10**6], [150, 0, 150, 0]], ids=str)
def test_wild_offsets_leave_other_slots_alone(name, offsets):
    case = case_of(name).but(cu_seqlens=indices(offsets))
    before = case.state.clone()
    getattr(F, name)(**case.arguments)
    assert torch.equal(case.state[4:], before[4:])
    assert torch.equal(case.state[0], before[0])


@pytest.mark.parametrize("name", STATEFUL)
def test_slot_beyond_two_to_the_31_elements(name):
    case = decode_cases([0], [1], dtype=BRAIN, slots=2)[name]
    pool = case.state.new_empty(2**31 + case.state[0].numel())
    far = pool.as_strided(case.state.shape, (2**31, *case.state.stride()[1:])).copy_(case.state)
    case.but(**{case.state_name: far}).check(getattr(F, name))


@pytest.mark.parametrize("state_dtype", [BRAIN, torch.float32], ids=str)
def test_decode_at_the_80b_geometry(state_dtype):
    slots = [5, 0, 8, 2]
    options = {"dtype": BRAIN, "state_dtype": state_dtype}
    conv_case(4, 1, None, slots, slots, channels=8192, **options).check(F.causal_conv1d)
    delta_case(4, 1, None, slots, slots, geometry=QWEN, **options).check(F.recurrent_gated_delta_rule)


def test_convolution_prefill_at_the_80b_geometry():
    conv_case(1, 333, [0, 2, 200, 333], [0, 2, 3], [1, 2, 3], dtype=BRAIN, channels=8192).check(F.causal_conv1d)


@pytest.mark.parametrize(
    ("geometry", "dtype", "normalise"),
    [
        ((2, 4, 128, 128), BRAIN, True),
        ((2, 4, 128, 128), torch.float16, True),
        ((2, 4, 128, 128), torch.float32, True),
        ((1, 3, 64, 192), BRAIN, False),
        ((1, 1, 256, 64), BRAIN, True),
    ],
    ids=str,
)
def test_prefill_at_real_head_sizes(geometry, dtype, normalise):
    case = delta_case(1, 700, [0, 1, 450, 700], [0, 2, 3], [1, 2, 3], dtype=dtype, geometry=geometry)
    case["k"].mul_(0.1)
    case.but(use_qk_l2norm=normalise).check(F.chunk_gated_delta_rule)


def test_fla_changes_only_the_named_slots():
    pytest.importorskip("fla.ops.gated_delta_rule")
    offsets, reads, writes = [3, 3, 80, 90, 200], [0, 2, -1, 3], [1, 2, 5, 3]
    case = delta_case(1, 210, offsets, reads, writes, dtype=BRAIN, state_dtype=torch.float32, geometry=QWEN)
    with policy(providers=["fla"]):
        case.check(F.chunk_gated_delta_rule)
