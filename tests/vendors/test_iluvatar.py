"""The Iluvatar profile: what it launches, on any machine, and its answers on a real GPU made to look like CoreX."""

import importlib
import pkgutil

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from infinishim import kernels
from infinishim.canonical import flash_attn_varlen_func
from infinishim.canonical.conformance import CASES
from infinishim.canonical.conformance.placing import Placed
from infinishim.canonical.providers import iluvatar
from infinishim.compat.infini import ops
from infinishim.core.platform import H100
from infinishim.kernels.launch import Launch
from infinishim.routing import explain
from support import triton_3_1
from support.paged import Batch
from support.reference import assert_matches

COREX = iluvatar.PROVIDER.platform
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="would compile every kernel")


@pytest.fixture
def launches(monkeypatch):
    """Every launch that is built."""
    built, build = [], Launch.__init__

    def record(self, *args, **kwargs):
        build(self, *args, **kwargs)
        built.append(self)

    monkeypatch.setattr(Launch, "__init__", record)
    return built


@pytest.fixture
def corex(monkeypatch):
    monkeypatch.setattr(torch, "corex", True, raising=False)


def operation(case):
    return Placed(case.build(16, seed=0), "cpu").operation


def write_args(device):
    """Wide enough a token for the most threads that any profile allows."""
    k, v = torch.randn(2, 3, 16, 128, device=device).half()
    k_cache, v_cache = torch.zeros(2, 2, 16, 16, 128, device=device).half()
    return k, v, torch.tensor([17, -1, 2], device=device), k_cache, v_cache


def assert_written(k, v, slots, k_cache, v_cache):
    for rows, cache in ((k, k_cache), (v, v_cache)):
        expected = torch.zeros_like(cache)
        expected[1, :, 1], expected[0, :, 2] = rows[0], rows[2]
        assert torch.equal(cache, expected)


def attend(b):
    return flash_attn_varlen_func(
        b.q, b.k_paged, b.v_paged, b.cu_q, b.cu_k, sum(b.q_lens), 430, causal=True, block_table=b.table, out=b.out
    )


@interpreted
def test_the_kernels_that_it_selects_keep_to_triton_3_1_and_its_launch_limits(launches):
    for case in CASES:
        if getattr(case, "cache", "") not in ("large", "far"):
            operation(case).prepare_triton(COREX._replace(capability=(9, 0)))
    assert len({launch.kernel for launch in launches}) >= 4  # decode, prefill, append and the cache write
    for launch in launches:
        assert launch.options.keys() <= triton_3_1.OPTIONS
        assert launch.options.get("num_warps", 4) * 64 <= 1024 and launch.options.get("num_stages", 1) <= 2
        assert max(launch.grid[1:]) <= 65535
    variants = {
        (launch.kernel.fn, tuple(name for name, value in launch.arguments.items() if value is False))
        for launch in launches
    }
    for function, switched_off in variants:
        assert not triton_3_1.newer_in(function, dict.fromkeys(switched_off, False)), function


@interpreted
def test_the_kernels_of_every_other_operator_keep_to_triton_3_1():
    found = {}
    for module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
        # Hopper's kernel is chosen on NVIDIA alone. Helpers in PTX are searched where they are called.
        if "hopper" not in module.name and not module.name.endswith(".early_launch"):
            for name, value in vars(importlib.import_module(module.name)).items():
                own = isinstance(value, InterpretedFunction) and value.fn.__module__ == module.name
                if own and name not in ("decoded_pairs", "decoded_fours", "widened") and "_shared" not in name:
                    off = dict.fromkeys(("EARLY", "PTX", "SHARED", "LIBDEVICE"), False)
                    found[module.name, name] = triton_3_1.newer_in(value.fn, off)
    assert found
    assert not {kernel: newer for kernel, newer in found.items() if newer}


@triton.jit
def _newer_helper(x, OFF: tl.constexpr):
    if OFF:
        tl.extra.cuda.gdc_wait()
    return tl.sum(tl.gather(x, x, min(0, 1)), dtype=tl.float32)


@triton.jit
def _newer_kernel(x, OFF: tl.constexpr):
    tl.store(x, _newer_helper(tl.load(x), OFF))


@interpreted
def test_the_search_finds_newer_language_in_helpers_and_live_branches():
    assert triton_3_1.newer_in(_newer_kernel.fn, {"OFF": False}) == {"gather", "min", "sum(dtype=)"}
    assert "extra" in triton_3_1.newer_in(_newer_kernel.fn, {"OFF": True})


@interpreted
@pytest.mark.parametrize(
    ("platform", "warps"),
    [(COREX, 128 // 64), (H100._replace(capability=(8, 0)), 256 // 32)],
    ids=["iluvatar", "nvidia"],
)
def test_the_cache_write_is_capped_at_128_threads_on_iluvatar_only(pretend, launches, platform, warps):
    pretend(platform)
    args = write_args("cpu")
    ops.paged_caching_infinilm(*args)
    assert_written(*args)
    assert [launch.options["num_warps"] for launch in launches] == [warps]


@interpreted
def test_key_offsets_go_to_the_kernel_as_they_are(pretend, launches):
    pretend(COREX)
    b = Batch([1, 1], [130, 300], heads=2, kv_heads=1)
    assert b.cu_k.tolist() == [0, 130, 430]
    assert_matches(attend(b), b.expected())
    assert launches[0].arguments["cu_k"].name == "cu_seqlens_k"


@pytest.mark.gpu
def test_on_a_gpu_launch_settings_are_each_vendors_own(monkeypatch, forget, launches):
    def settings(provider):
        forget()
        launches.clear()
        args, b = write_args("cuda"), Batch([1, 1], [130, 300], device="cuda")
        assert explain(ops.paged_caching_infinilm, *args).provider == provider
        ops.paged_caching_infinilm(*args)
        assert_written(*args)
        assert_matches(attend(b), b.expected())
        made = [launch for launch in launches if launch.kernel.__name__ != "_idle"]  # a probe, once in a process
        return [(launch.grid, launch.options, launch.compiled.metadata.num_warps) for launch in made]

    nvidia = settings("native")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "corex", True, raising=False)
        corex = settings("iluvatar")
    assert (nvidia[0][2], corex[0][2]) == (256 // 32, 128 // 64)
    assert all(options.keys() <= triton_3_1.OPTIONS and options.get("num_stages", 1) <= 2 for _, options, _ in corex)
    assert settings("native") == nvidia


@pytest.mark.gpu
def test_on_a_gpu_the_canonical_prefill_is_implementation_0_and_allocates_nothing(corex):
    b = Batch([130, 200], [130, 300], device="cuda")
    assert b.cu_k.tolist() == [0, 130, 430]
    args = b.q, b.k_paged, b.v_paged, b.cu_q, b.cu_k, None, b.table, 200, 300
    options = {"causal": True, "out": b.out, "implementation_index": 0}
    decision = explain(ops.flash_attn_varlen_func, *args, **options)
    assert (decision.provider, decision.costs) == ("iluvatar", ())
    ops.flash_attn_varlen_func(*args, **options)
    b.out.fill_(torch.nan)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    ops.flash_attn_varlen_func(*args, **options)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert_matches(b.out, b.expected())


@pytest.mark.gpu
@pytest.mark.parametrize("q_lens", [[1, 1], [100, 120]], ids=["decode", "prefill"])
def test_on_a_gpu_a_graph_replays_after_offsets_and_tables_change_in_place(corex, q_lens):
    b, later = (Batch(q_lens, kv_lens, device="cuda") for kv_lens in ([130, 300], [300, 130]))
    assert_matches(attend(b), b.expected())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        attend(b)
    for name in ("q", "k_cache", "v_cache", "table", "cu_k", "out"):
        getattr(b, name).copy_(getattr(later, name))
    graph.replay()
    assert_matches(b.out, later.expected())
