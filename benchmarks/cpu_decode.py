"""CPU decode through the shim, beside the loop that anyone would write first.

python benchmarks/cpu_decode.py
"""

import functools
import statistics
import warnings

import torch
from torch.nn.functional import scaled_dot_product_attention

from infinishim.cli.measuring.scene import Scene
from infinishim.cli.measuring.timers import eager_time
from infinishim.cli.measuring.workloads import Workload
from infinishim.compat.infini import ops


def plain_loop(scene: Scene) -> None:
    """Index each sequence's pages, and let SDPA handle the groups."""
    for row, length in enumerate(scene.workload.kv_lens):
        pages = scene.tables[0][row].long()
        k, v = (
            cache[pages].transpose(0, 1).flatten(1, 2)[None, :, :length] for cache in (scene.k_cache, scene.v_cache)
        )
        scene.out[row] = scaled_dot_product_attention(scene.q[row, None, :, None], k, v, enable_gqa=True)[0, :, 0]


def main() -> None:
    warnings.simplefilter("ignore", DeprecationWarning)
    print(f"16 sequences of 2,048 tokens, 32/8 heads of 128, page size 16, {torch.get_num_threads()} threads")
    for dtype in ("float32", "bfloat16", "float16"):
        scene = Scene(Workload("cpu", "decode", 32, 8, 128, (1,) * 16, (2048,) * 16, page_size=16, dtype=dtype), "cpu")
        calls = [scene.calls(ops.paged_attention_infinilm)[0], functools.partial(plain_loop, scene)]
        if max(map(scene.error_of, calls)) > scene.tolerance:
            raise RuntimeError(f"wrong answer in {dtype}")
        rounds = [[eager_time([call], "cpu") / 1e3 for call in calls] for _ in range(5)]
        shim, plain = map(statistics.median, zip(*rounds, strict=True))
        print(f"{dtype}: shim {shim:.1f} ms, plain loop {plain:.1f} ms, {plain / shim:.1f}x")


if __name__ == "__main__":
    main()
