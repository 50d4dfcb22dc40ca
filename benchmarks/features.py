"""What 8-bit caches, `batch_invariant`, a soft cap and the portable prefill kernel gain or cost. Needs a Hopper GPU.

python benchmarks/features.py [--count N [--first SEED] [--large-decode]]
"""

import argparse
import functools
import itertools
import statistics
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import peers
import torch
from comparing import Replay, checked, in_turns
from shapes import sweep

from infinishim.canonical import flash_attn_varlen_func, flash_attn_with_kvcache
from infinishim.cli.measuring.scene import Scene
from infinishim.cli.measuring.workloads import Workload, read_workloads
from infinishim.kernels.attention import hopper
from infinishim.routing import policy

MLA = Workload("mla-32x4k", "decode", 16, 1, 576, (1,) * 32, (4096,) * 32, value_dim=512)
STEP = 1 / 32
"""The int8 caches' scale. Its multiples are exact in bfloat16, so that the reference sees the same values."""
MILD_CAP = 1000.0
"""It costs what any cap does, and moves these scores too little for the reference to need it."""
LARGE = 2**28
"""Bytes of keys and values in bfloat16."""
COMPARISONS = (
    ("bf16", "fp8"), ("bf16", "int8"), ("flashinfer fp8", "fp8"), ("batch_invariant", "bf16"), ("soft cap", "bf16"),
    ("fa3", "portable"),
)  # fmt: skip


def native(scene: Scene, caches: peers.Caches | None = None, invariant: bool = False, **options: Any) -> Replay:
    row = scene.workload
    k, v = (cache.transpose(1, 2) for cache in caches or (scene.k_cache, scene.v_cache))
    if row.op == "decode":
        call = functools.partial(flash_attn_with_kvcache, scene.q[:, None], k, v, cache_seqlens=scene.lens)
    else:
        cu_k = torch.nn.functional.pad(scene.lens.cumsum(0), (1, 0)).int()
        bounds = max(row.q_lens), max(row.kv_lens)
        call = functools.partial(flash_attn_varlen_func, scene.q, k, v, scene.cu_q, cu_k, *bounds, causal=True)
    with policy(providers=["native"], batch_invariant=invariant):
        return checked(scene, [functools.partial(call, block_table=table, **options) for table in scene.tables])


def eight_bits(row: Workload) -> Iterator[tuple[str, Replay]]:
    scene, one = Scene(row, "cuda"), torch.ones((), device="cuda")
    caches = peers.fp8_caches(scene)
    yield "fp8", native(scene, caches, k_scale=one, v_scale=one)
    if peers.installed("flashinfer") and row is not MLA:
        yield from (("flashinfer fp8", checked(scene, calls)) for calls in peers.flashinfer_variants(scene, caches))
    scene = Scene(row, "cuda")
    k, v = ((cache / STEP).round().clamp(-127, 127).to(torch.int8) for cache in (scene.k_cache, scene.v_cache))
    scene.k_cache.copy_(k * STEP)
    scene.v_cache.copy_(v * STEP)
    yield "int8", native(scene, (k, v), k_scale=one * STEP, v_scale=one * STEP)


def contenders(row: Workload) -> Iterator[tuple[str, Replay]]:
    scene = Scene(row, "cuda")
    yield "bf16", native(scene)
    yield "batch_invariant", native(scene, invariant=True)
    yield from eight_bits(row)
    if row.op == "prefill":
        yield "soft cap", native(scene, softcap=MILD_CAP)
        with mock.patch.object(hopper, "is_hopper", return_value=False):
            yield "portable", native(scene, softmax_scale=scene.scale)  # an argument more, so it is planned anew
        if peers.installed("fa3"):
            yield from (("fa3", checked(scene, calls)) for calls in peers.fa3_variants(scene))


def is_large_decode(row: Workload) -> bool:
    return row.op == "decode" and row.kv_bytes >= LARGE


def summarise(results: dict[Workload, dict[str, float]]) -> Iterator[str]:
    """For each comparison, the first one's time over the second's."""
    kinds = {
        "decode": [times for row, times in results.items() if row.op == "decode"],
        "large decode": [times for row, times in results.items() if is_large_decode(row)],
        "prefill": [times for row, times in results.items() if row.op == "prefill"],
    }
    for (kind, rows), (first, second) in itertools.product(kinds.items(), COMPARISONS):
        if ratios := [times[first] / times[second] for times in rows if first in times and second in times]:
            mean, low, high = statistics.geometric_mean(ratios), min(ratios), max(ratios)
            yield f"{kind}, {first} / {second}: {mean:.2f} ({low:.2f} to {high:.2f}) over {len(ratios)} rows"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, help="time this many drawn shapes instead of the built-in workloads")
    parser.add_argument(
        "--first", type=int, default=6000, help="the kernels were tuned on seeds below 6000, and from 10000 on"
    )
    parser.add_argument("--large-decode", action="store_true", help="of those shapes, only the large decodes")
    options = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)
    results = {}
    rows = [*read_workloads(), MLA] if options.count is None else sweep(options.first, options.count)
    for row in filter(is_large_decode, rows) if options.large_decode else rows:
        results[row] = times = in_turns(contenders(row))
        print(f"{row.name:22} µs:", ", ".join(f"{name} {time:.1f}" for name, time in times.items()), flush=True)
    print(*summarise(results), sep="\n")


if __name__ == "__main__":
    main()
