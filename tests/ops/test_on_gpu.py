"""Streams, syncs, launches and graphs."""

import contextlib

import pytest
import torch

from infinishim.compat.infini import ops
from infinishim.routing import InvalidCallError
from support.operators import EXAMPLES, assert_near, blank, ints, randn

pytestmark = pytest.mark.gpu

DECODE_PATH = [
    "rotary_embedding",
    "rotary_embedding_infinilm",
    "kv_caching_infinilm",
    "silu_and_mul",
    "topksoftmax_infinilm",
]


def warmed(name):
    """The operator, with its plan made and its kernel compiled, and an example that has not been run."""
    function = getattr(ops, name)
    function(*EXAMPLES[name](3).args)
    example = EXAMPLES[name](3)
    torch.cuda.synchronize()
    return function, example


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", ["relu_infinilm", "rotary_embedding_infinilm"])
@pytest.mark.parametrize("choice", ["named", "zero", "left out"])
def test_work_queues_behind_the_stream_that_was_asked_for(name, choice):
    function, example = warmed(name)
    current, other = torch.cuda.Stream(), torch.cuda.Stream()
    wanted, handle = {
        "named": (other, other.cuda_stream),
        "zero": (torch.cuda.default_stream(), 0),
        "left out": (current, None),
    }[choice]
    x = example.keywords["input"]
    values = x.clone()
    x.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(wanted):  # on any other stream, the operator would run early and read zeros
        torch.cuda._sleep(200_000_000)
        x.copy_(values)
    with torch.cuda.stream(current):
        function(*example.args, stream=handle)
        assert torch.cuda.current_stream() == current
    torch.cuda.synchronize()
    example.assert_written()


@pytest.mark.parametrize("name", EXAMPLES)
def test_no_operator_waits_for_the_device(name):
    function, example = warmed(name)
    with no_host_sync():
        function(*example.args)
    example.assert_written()


def test_sampling_with_limits_on_the_cpu_does_not_wait_for_the_device():
    logits, out = randn(4, 50_000), blank(4, dtype=torch.int32)
    k, p = torch.tensor([1]), torch.tensor([0.9] * 4)
    with no_host_sync():
        ops.top_k_top_p_sample_infinilm(logits, k, p, 1, 0, out)
    k.fill_(1000)
    assert out.tolist() == logits.argmax(1).tolist()


def test_limits_on_the_cpu_are_refused_in_a_graph():
    logits, out = randn(4, 50), blank(4, dtype=torch.int32)
    ops.top_k_top_p_sample_infinilm(logits, torch.tensor([1]), None, 1, 0, out)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(InvalidCallError, match="during graph capture"):
        ops.top_k_top_p_sample_infinilm(logits, torch.tensor([1]), None, 1, 0, out)


@pytest.mark.parametrize("name", DECODE_PATH)
def test_decode_path_operator_is_one_launch(name):
    function, example = warmed(name)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function(*example.args)
        torch.cuda.synchronize()
    on_device = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    (kernel,) = [event for event in on_device if "Activity Buffer" not in event]
    assert kernel in ("_rotate", "_write_dense", "_silu_and_mul", "_top_experts")


@pytest.mark.parametrize("name", ["silu_and_mul", "topksoftmax_infinilm"])
def test_a_new_number_of_tokens_compiles_nothing(name):
    from infinishim.kernels.launch import _VARIANTS

    function, _ = warmed(name)
    before = len(_VARIANTS)
    for tokens in (1, 2, 16, 137):
        example = EXAMPLES[name](tokens)
        function(*example.args)
        example.assert_written()
    assert len(_VARIANTS) == before


@pytest.mark.parametrize("name", [*DECODE_PATH, "random_sample_infinilm", "top_k_top_p_sample_infinilm"])
def test_graph_replays_on_new_inputs(name):
    function, captured = warmed(name)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function(*captured.args)
    fresh = EXAMPLES[name](3)
    for target, source in zip(captured.args, fresh.args, strict=True):
        if torch.is_tensor(target):
            target.copy_(source)
    graph.replay()
    captured._replace(expected=fresh.expected).assert_written()


def test_wild_indices_neither_fault_nor_spill():
    wild = ints([-1, 4, 2**31, 2**62, -(2**62)])
    caches = blank(2, 5, 2, 4, 8)
    ops.kv_caching_infinilm(*randn(2, 5, 2, 1, 8), wild, *caches)
    assert caches.equal(blank(2, 5, 2, 4, 8))
    x, out = randn(5, 2, 8), blank(5, 2, 8)
    ops.rotary_embedding_infinilm(x, wild, randn(4, 4).zero_(), randn(4, 4).fill_(1), False, out)
    assert_near(out, x, 0)
