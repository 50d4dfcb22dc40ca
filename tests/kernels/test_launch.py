"""A `Launch` gives a kernel the right tensors, and the right variant for them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

from infinishim.core.errors import ProviderRefusedError
from infinishim.dispatch.arguments import describe
from infinishim.kernels import launch
from infinishim.kernels.launch import Launch, compiled_together, first_fitting
from support import DEVICE


@triton.jit(do_not_specialize=("count",))
def _gather(target, source, step, count, factor, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    values = tl.load(source + at * step, mask=at < count)
    if factor is not None:
        values *= factor
    tl.store(target + at, values, mask=at < count)


def gathered(source, factor=None):
    """The launch that copies `source`, and the copy."""
    args = ["not a tensor", source, torch.zeros_like(source, memory_format=torch.contiguous_format)]
    run = Launch(
        _gather, (1,), str(source.device), target=describe("target", 2, args[2]),
        source=describe("source", 1, source), step=source.stride(0), count=len(source), factor=factor, BLOCK=512,
    )  # fmt: skip
    run(args)
    return run, args[2]


@pytest.fixture(params=["direct", pytest.param("through-triton", marks=pytest.mark.gpu)])
def either_launcher(request, monkeypatch):
    if request.param == "through-triton":
        monkeypatch.setattr(launch, "_VARIANTS", {})
        monkeypatch.setattr(launch, "layout_of", lambda compiled: None)


def test_each_alignment_stride_and_dtype_gets_a_variant_that_suits_it(either_launcher):
    memory = torch.randn(512, device=DEVICE)
    for source in (memory, memory[1:], memory[::3], memory[::16], memory.half()):
        assert torch.equal(gathered(source)[1], source)
    assert torch.equal(gathered(memory, factor=2.0)[1], memory * 2)


def test_fusion_is_asked_for_whatever_tritons_default():
    assert gathered(torch.ones(4, device=DEVICE))[0].options["enable_fp_fusion"] is True


def test_missing_argument_is_named():
    with pytest.raises(TypeError, match="factor"):
        Launch(_gather, (1,), DEVICE, target=None, source=None, step=1, count=1, BLOCK=16)


def test_tiles_step_down_until_one_fits_and_else_the_provider_refuses():
    def build(size):
        if size > 100:
            raise OutOfResources(size, 100, "shared memory")
        return size

    assert first_fitting([256, 128, 64, 32], build) == 64
    with pytest.raises(ProviderRefusedError, match="needs 128 of shared memory, and there is 100"):
        first_fitting([256, 128], build)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.version.cuda, reason="needs NVIDIA's driver")
def test_threads_share_one_launch_that_goes_straight_to_the_driver():
    run, _ = gathered(torch.randn(512, device=DEVICE))
    assert run.layout is not None
    sources = torch.randn(400, 512, device=DEVICE)
    targets = torch.zeros_like(sources)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, zip([None] * 400, sources, targets, strict=True)))
    assert torch.equal(targets, sources)


@pytest.mark.gpu
def test_launches_that_compile_together_run_and_a_failure_among_them_leaves_triton_usable(monkeypatch):
    monkeypatch.setattr(launch, "_VARIANTS", {})
    args = torch.randn(16, device=DEVICE), torch.zeros(16, device=DEVICE)
    specs = {name: describe(name, at, args[at]) for at, name in enumerate(("source", "target"))}

    def built(*blocks):
        with compiled_together():
            return [Launch(_gather, (1,), "cuda:0", **specs, step=1, count=16, factor=2.0, BLOCK=n) for n in blocks]

    with pytest.raises(triton.CompilationError):
        built(16, 17)
    for run in built(16, 32, 64):
        args[1].zero_()
        run(args)
        assert torch.equal(args[1], args[0] * 2)


@pytest.mark.gpu
def test_unspecialised_count_shares_one_compiled_kernel():
    memory = torch.randn(512, device=DEVICE)
    assert len({id(gathered(memory[:count])[0].compiled) for count in (1, 16, 37)}) == 1


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two devices")
def test_tensors_may_be_on_another_device_than_the_current_one():
    source = torch.randn(512, device="cuda:1")
    assert torch.equal(gathered(source)[1], source)
    assert torch.cuda.current_device() == 0
