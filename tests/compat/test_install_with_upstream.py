"""`install()` where upstream is installed, against simulators of its two packages."""

import copy
import gc
import importlib
import inspect
import pickle
import sys
import warnings
import weakref

import pytest
import torch

from infinishim.compat import infinicore as stand_in
from infinishim.compat import install, uninstall
from infinishim.compat.infinicore._bridge import handle_in
from infinishim.compat.upstream import preconditions as limits
from infinishim.routing import InvalidCallError, NoProviderError, VerificationError, explain, policy
from support import DEVICE
from support.paged import Batch
from support.reference import assert_matches, rotate
from support.upstream import INFINICORE, INFINIOPS, importable


@pytest.fixture(autouse=True)
def _both_packages():
    with importable(INFINIOPS, INFINICORE):
        yield
        uninstall()


@pytest.fixture
def ops():
    install()
    return importlib.import_module("infini.ops")


@pytest.fixture
def core():
    install()
    return importlib.import_module("infinicore")


@pytest.fixture
def core_serves_cpu(monkeypatch):
    """The real one has no attention kernels there."""
    for name in ("paged_attention", "paged_caching"):
        monkeypatch.setitem(limits.CORE_VENDORS, name, {"cpu", "nvidia"})


def decode_batch(**options):
    batch = Batch([1, 1], [5, 20], device=DEVICE, **options)
    return batch, (batch.q, batch.k_cache, batch.v_cache, batch.table, batch.lens, None, batch.scale, batch.out)


def settle():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def theirs(core, args):
    settle()  # upstream's callers see to it that its tensors are ready on its stream
    return [core.Tensor(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]


def namespaces():
    roots = ("infini", "infinicore")
    return {name: dict(vars(module)) for name, module in sys.modules.items() if name.partition(".")[0] in roots}


@pytest.mark.parametrize("imported_first", [True, False])
def test_routable_call_skips_upstream_whenever_it_was_imported(imported_first):
    if not imported_first:
        install()
    import infini.ops
    import infinicore

    install()
    batch, args = decode_batch()
    assert infini.ops.paged_attention_infinilm(*args) is None
    assert_matches(batch.out, batch.expected())
    assert_matches(infinicore.paged_attention(*args[:-1]), batch.expected())
    assert infini.ops.calls == infinicore.calls == []


def test_only_legacy_operators_change_and_uninstall_restores_all():
    import infini.ops
    import infinicore

    before = namespaces()
    install()
    install()
    after = namespaces()
    assert {f"{m}.{name}" for m in before for name in before[m] if after[m][name] is not before[m][name]} == {
        "infini.ops.causal_softmax_infinilm",
        "infini.ops.paged_attention_infinilm",
        "infini.ops.top_k_top_p_sample_infinilm",
        "infinicore.paged_attention",
        "infinicore.paged_caching",
        "infinicore.ops.paged_attention.paged_attention",
        "infinicore.ops.paged_caching.paged_caching",
        "infinicore.nn.functional.random_sample",
        "infinicore.nn.functional.random_sample.random_sample",
        "infinicore.nn.functional.rope",
        "infinicore.nn.functional.rope.rope",
    }
    assert infinicore.paged_attention is infinicore.ops.paged_attention.paged_attention
    held = infini.ops.paged_attention_infinilm
    assert held.__wrapped__ is before["infini.ops"]["paged_attention_infinilm"]

    uninstall()
    after = namespaces()
    assert {m: {n: id(v) for n, v in after[m].items()} for m in after} == {
        m: {n: id(v) for n, v in before[m].items()} for m in before
    }
    held(*decode_batch()[1])
    assert len(infini.ops.calls) == 1
    assert not explain(held, *decode_batch(index_dtype=torch.int64)[1]).upstream


def test_import_after_uninstall_is_not_wrapped():
    install()
    importlib.util.find_spec("infinicore")  # leaves a hook with wrapt
    uninstall()
    assert inspect.isfunction(importlib.import_module("infinicore").paged_attention)


@pytest.mark.parametrize(("folder", "real", "absent"), [(INFINIOPS, 0, 1), (INFINICORE, 1, 0)], ids=["ops", "core"])
def test_either_package_may_be_installed_without_the_other(folder, real, absent):
    sys.path[:2] = [folder]
    install()
    modules = [importlib.import_module(name) for name in ("infini.ops", "infinicore")]
    assert modules[real].__file__.startswith(folder)
    assert modules[absent].__name__.startswith("infinishim.compat.")


def test_submodule_that_is_imported_later_is_wrapped_then(tmp_path):
    (tmp_path / "infinicore/nn/functional").mkdir(parents=True)
    (tmp_path / "infinicore/__init__.py").touch()
    (tmp_path / "infinicore/nn/__init__.py").touch()
    (tmp_path / "infinicore/nn/functional/__init__.py").write_text("from .rope import rope")
    (tmp_path / "infinicore/nn/functional/rope.py").write_text("def rope(): return 'upstream'")
    sys.path.insert(0, str(tmp_path))
    install()
    from infinicore.nn import functional

    original = functional.rope.__wrapped__
    assert inspect.isfunction(original)
    uninstall()
    assert functional.rope is original


def test_wrapper_still_looks_and_travels_like_the_function(ops):
    wrapper = ops.paged_attention_infinilm
    assert (wrapper.__name__, wrapper.__doc__) == ("paged_attention_infinilm", "Upstream's decode.")
    assert inspect.signature(wrapper) == inspect.signature(wrapper.__wrapped__)
    assert pickle.loads(pickle.dumps(wrapper)) is copy.deepcopy(wrapper) is copy.copy(wrapper) is wrapper


def test_operator_that_upstream_has_retired_is_supplied(ops):
    out = torch.empty(2, device=DEVICE)
    ops.relu_infinilm(torch.tensor([-1.0, 2.0], device=DEVICE), out)
    assert out.tolist() == [0, 2]
    assert ops.ReluInfinilm.active_implementation_indices(DEVICE) == [0]


def test_fallback_is_upstreams_kernel_on_the_callers_stream(ops):
    batch, args = decode_batch(index_dtype=torch.int64)
    decision = explain(ops.paged_attention_infinilm, *args)
    assert (decision.route, decision.upstream, ops.calls) == ("legacy", True, [])
    handle = torch.cuda.Stream().cuda_stream if DEVICE == "cuda" else 0
    settle()
    ops.paged_attention_infinilm(*args, stream=handle)
    settle()
    assert ops.calls == [("paged_attention_infinilm", handle)]
    assert_matches(batch.out, batch.expected())


@pytest.mark.parametrize("options", [{"dtype": torch.float32}, {"head_dim": 32}])
def test_call_that_upstream_would_abort_on_falls_back_to_ours(ops, options):
    batch, args = decode_batch(index_dtype=torch.int64, **options)
    ops.paged_attention_infinilm(*args)
    assert ops.calls == []
    assert_matches(batch.out, batch.expected())


def test_device_that_upstream_was_not_built_for_falls_back_to_ours(ops):
    ops.devices.clear()
    batch, args = decode_batch(index_dtype=torch.int64)
    ops.paged_attention_infinilm(*args)
    assert ops.calls == []
    assert_matches(batch.out, batch.expected())


def test_invalid_or_forbidden_call_never_reaches_upstream(ops):
    _, args = decode_batch(index_dtype=torch.int64)
    with pytest.raises(InvalidCallError, match="q has shape"):
        ops.paged_attention_infinilm(args[0][0], *args[1:])
    with policy(fallback=False), pytest.raises(NoProviderError):
        ops.paged_attention_infinilm(*args)
    assert ops.calls == []


def test_warnings_point_at_the_callers_line(ops, core):
    _, args = decode_batch(index_dtype=torch.int64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        line = inspect.currentframe().f_lineno
        ops.paged_attention_infinilm(*args)
        core.paged_attention(*theirs(core, args[:-1]))
    sites = [(w.filename, w.lineno - line) for w in caught if "paged_attention" in str(w.message)]
    assert sites == [(__file__, 1), (__file__, 1), (__file__, 2)]


def test_shadow_verification_compares_with_upstreams_kernel(ops):
    _, args = decode_batch()
    with policy(verify=1.0, on_mismatch="raise"):
        ops.paged_attention_infinilm(*args)
        assert len(ops.calls) == 1
        ops.error = 1.0
        with pytest.raises(VerificationError):
            ops.paged_attention_infinilm(*args)


def test_upstreams_legacy_kernel_is_not_verified_against_itself(ops):
    ops.error = 1.0
    with policy(providers=[], verify=1.0, on_mismatch="raise"), pytest.raises(VerificationError):
        ops.paged_attention_infinilm(*decode_batch()[1])
    assert len(ops.calls) == 1


def test_wrapped_functions_compile_as_one_graph(ops, core):
    batch, args = decode_batch()

    def step(*args):
        ops.paged_attention_infinilm(*args)
        return core.paged_attention(*args[:-1])

    assert_matches(torch.compile(step, fullgraph=True, backend="eager")(*args), batch.expected())
    assert_matches(batch.out, batch.expected())
    assert ops.calls == core.calls == []


def test_upstream_tensors_in_give_an_upstream_tensor_out(core):
    batch, args = decode_batch()
    for function in (core.paged_attention, stand_in.paged_attention):
        out = function(*theirs(core, args[:-1]))
        core.sync_stream()
        assert type(out) is core.Tensor
        assert_matches(out.values, batch.expected())
    assert core.calls == []


def test_routing_does_not_keep_upstreams_tensors_alive(core):
    inputs = theirs(core, decode_batch()[1][:-1])
    alive = weakref.ref(core.paged_attention(*inputs))
    core.sync_stream()
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("mixed", [False, True])
def test_routed_call_keeps_its_place_on_infinicores_stream(core, mixed):
    batch, args = decode_batch()
    expected, late = batch.expected(), batch.q.clone()
    seen = torch.empty_like(batch.out)
    q, *rest, out = theirs(core, args)
    if mixed:
        rest = args[1:-1]
    core.paged_attention(q, *rest, out=out)  # compiles the kernel, which could outlast upstream's delay
    core.sync_stream()
    batch.q.zero_()
    batch.out.zero_()
    settle()

    core.enqueue(lambda: batch.q.copy_(late))
    assert core.paged_attention(q, *rest, out=out) is out
    core.enqueue(lambda: seen.copy_(batch.out))
    core.sync_stream()
    assert_matches(seen, expected)


@pytest.mark.gpu
def test_routed_call_does_not_make_the_host_wait_for_infinicores_stream(core):
    *inputs, out = theirs(core, decode_batch()[1])
    core.paged_attention(*inputs, out=out)
    core.sync_stream()
    core.enqueue(lambda: torch.cuda._sleep(2_000_000_000))
    core.paged_attention(*inputs, out=out)
    assert not core.state.stream.query()
    core.sync_stream()


@pytest.mark.usefixtures("core_serves_cpu")
def test_infinicore_fallback_gets_the_callers_own_tensors(core):
    batch, args = decode_batch(index_dtype=torch.int64)
    *inputs, out = theirs(core, args)
    assert core.paged_attention(*inputs, out=out) is out
    core.sync_stream()
    assert core.calls == [("paged_attention", inputs[0])]
    assert_matches(batch.out, batch.expected())


@pytest.mark.usefixtures("core_serves_cpu")
def test_infinicore_fallback_on_torch_tensors_is_done_in_torchs_order(core):
    cache = torch.zeros(2, 2, 2, 4, 8, device=DEVICE)
    k, v = torch.randn(2, 1, 2, 8, device=DEVICE)
    with policy(providers=[]):
        core.paged_caching(cache[0], cache[1], k, v, torch.tensor([6], device=DEVICE))
    assert torch.equal(cache[:, 1, :, 2], torch.cat([k, v]))
    assert [(name, lent.data_ptr()) for name, lent in core.calls] == [("paged_caching", k.data_ptr())]


@pytest.mark.parametrize(("algo", "interleaved"), [("GPT_J", True), ("GPT_NEOX", False)])
def test_upstreams_rope_algo_means_the_same_on_its_kernel_and_on_ours(core, algo, interleaved):
    functional = core.nn.functional
    x, (sin, cos) = torch.randn(3, 2, 8, device=DEVICE).half().float(), torch.randn(2, 5, 4, device=DEVICE)
    positions = torch.tensor([4, 0, 2], device=DEVICE)
    expected = rotate(x, cos[positions], sin[positions], interleaved)
    for data in (x, x.half()):  # upstream's takes only tables of x's dtype
        assert_matches(functional.rope(data, positions, sin, cos, getattr(functional.RopeAlgo, algo)).half(), expected)
    assert [lent.dtype for _, lent in core.calls] == [core.float32]


def test_infinicores_sampler_gets_every_call_that_it_takes_and_no_other(core):
    sample, logits = core.nn.functional.random_sample, torch.tensor([9.0, 2.0, 1.0, 0.0], device=DEVICE)
    assert [int(sample(logits, 0.8, 1.0, *numbers)) for numbers in [(2, 1.0), (-1, 1.0), (0, 0.0)]] == [1, 3, 0]
    with pytest.raises(InvalidCallError, match="topk is 0"):
        sample(logits, 0.8, 1.0, 0, 1.0)
    assert sample(logits, 0.8, 1.0, 2, 1.0, out=torch.full((1,), 7, device=DEVICE)).tolist() == [0]
    assert len(core.calls) == 3


def test_calls_are_left_to_infinicore_while_it_records_a_graph(core):
    _, args = decode_batch()
    *inputs, out = theirs(core, args)
    core.state.recording = True
    core.paged_attention(*inputs, out=out)
    core.sync_stream()
    assert core.calls == [("paged_attention", inputs[0])]
    with pytest.raises(RuntimeError, match="recording a graph"):
        stand_in.paged_attention(*inputs, out=out)


@pytest.mark.skipif(torch.accelerator.current_accelerator() is not None, reason="needs a CPU-only torch")
def test_device_that_torch_cannot_reach_is_left_to_infinicore(core):
    *inputs, out = theirs(core, decode_batch()[1])
    inputs[0].device = core.device("cuda", 0)
    core.paged_attention(*inputs, out=out)
    assert core.calls == [("paged_attention", inputs[0])]


def test_stream_handle_is_read_from_a_capsule_an_int_or_a_null_pointer(core):
    assert [handle_in(s) for s in (core.capsule(2**40 + 8), 24, None, object())] == [2**40 + 8, 24, 0, None]
