"""What is compiled for a Hopper GPU, and when. Each test runs in a process that has Triton's compiler, but no GPU."""

import os
import subprocess
import sys
import textwrap

import pytest

pytest.importorskip("triton", minversion="3.6")

PREFILL = """
import torch
from infinishim.core.platform import H100
from infinishim.dispatch.arguments import describe
from infinishim.kernels import launch
from infinishim.kernels.attention import Attention
from infinishim.kernels.attention.hopper import launches

variants = set()
launch.Launch._load = lambda self: variants.add(self.variant)
launch._compile_in_threads = lambda launches: None

SIZES = (1, 8000, 8000), (1, 9, 9000), (40, 160, 3000), (40, 5000, 9000), (200, 9000, 9000), (9, 90, 90), (7, 8, 5000)

def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")

def prepared(cache, sequences, tokens, keys):
    tensors = {name: empty(tokens, 32, cache.shape[-1]) for name in ("q", "out")} | {"k": cache, "v": cache}
    sizes = {"table": (sequences, -(-keys // 256)), "kv_lens": (sequences,), "cu_q": (sequences + 1,)}
    tensors |= {name: empty(*shape, dtype=torch.int32) for name, shape in sizes.items()}
    specs = {name: describe(name, at, tensor) for at, (name, tensor) in enumerate(tensors.items())}
    return launches.prepare(Attention(**specs, scale=0.1, window_right=0), H100).steps
"""


def printed(*pieces):
    code, environment = "".join(map(textwrap.dedent, pieces)), os.environ | {"TRITON_INTERPRET": "0"}
    return subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split()


def test_after_a_layouts_first_prefill_no_size_needs_another_kernel():
    code = """
    for cache in (empty(999, 256, 8, 128), empty(999, 256 * 1024 + 128)[:, 128:].view(999, 256, 8, 128)):
        prepared(cache, 1, 300, 300)
        before = len(variants)
        for size in SIZES:
            prepared(cache, *size)
        print(before, len(variants))
    """
    first, first_later, second, second_later = map(int, printed(PREFILL, code))
    assert first == first_later < second == second_later


def test_caches_of_two_to_the_31_rows_are_not_read_in_bulk():
    code = """
    for dtype in (torch.float16, torch.int8):
        for pages in (2**20 - 1, 2**20 + 1):
            steps = prepared(empty(pages, 8, 256, 64, dtype=dtype).transpose(1, 2), 1, 8000, 8000)
            print(*[step.arguments["BULK"] for step in steps if "BULK" in step.arguments])
    """
    assert printed(PREFILL, code) == ["True", "False"] * 2


def test_a_thread_that_outlives_the_main_one_gets_its_kernels():
    code = """
    import threading
    import triton
    from infinishim.kernels import launch

    def serve():
        threading.main_thread().join()
        with launch.compiled_together():
            for count in (1, 2):
                launch.Launch(launch._idle, (1,), "cpu", count=count)

    launch.Launch._compile = lambda self: triton.runtime._async_compile.active_mode.get().executor.submit(int)
    launch.Launch._load = lambda self: print(self.arguments["count"])
    threading.Thread(target=serve).start()
    """
    assert printed(code) == ["1", "2"]


def test_a_kernels_key_on_disk_does_not_depend_on_which_kernel_ran_first():
    code = """
    from infinishim.kernels.attention.decode_kernel import attend_stretch
    from infinishim.kernels.attention.hopper.kernel import attend_hopper
    from infinishim.kernels.variants import settle_cache_key

    for kernel in [attend_stretch, attend_hopper][::{}]:
        settle_cache_key(kernel)
    print(attend_stretch.cache_key, attend_hopper.cache_key)
    """
    keys = printed(code.format(1))
    assert len(set(keys)) == 2 and printed(code.format(-1)) == keys
