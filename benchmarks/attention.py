"""Device time of legacy calls through the shim, beside FlashAttention 2 and 4. Needs an NVIDIA GPU.

python benchmarks/attention.py [--only 'decode-*'] [--json FILE]
"""

import argparse
import fnmatch
import json
import statistics
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import peers
import torch
import triton

from infinishim.cli.measuring.scene import Scene
from infinishim.cli.measuring.timers import REPEATS, captured
from infinishim.cli.measuring.workloads import Workload, read_workloads
from infinishim.compat.infini import ops
from infinishim.routing import explain, policy

Replay = Callable[[], float]

_LONG = Workload("mixed-prefill-part", "prefill", 32, 8, 128, (4096,), (4096,))
_SHORT = Workload("mixed-decode-part", "decode", 32, 8, 128, (1,) * 63, (2048,) * 63)
EXTRA = [
    _LONG,
    _SHORT,
    replace(_LONG, name="mixed", q_lens=_LONG.q_lens + _SHORT.q_lens, kv_lens=_LONG.kv_lens + _SHORT.kv_lens),
    Workload("mla-32x4k", "decode", 16, 1, 576, (1,) * 32, (4096,) * 32, value_dim=512),
]


def checked(scene: Scene, calls: list[Any]) -> Replay:
    error = scene.error_of(calls[0])
    if error > scene.tolerance:
        raise RuntimeError(f"{scene.workload.name}: wrong answer, off by {error}")
    replay = captured(calls)
    return lambda kept=scene: replay()  # the graph needs the scene's memory


def through_shim(scene: Scene, **settings: Any) -> Replay:
    with policy(**settings):
        return checked(scene, scene.calls(operator_of(scene)))


def operator_of(scene: Scene) -> Callable[..., None]:
    return ops.paged_attention_infinilm if scene.workload.op == "decode" else ops.paged_attention_prefill_infinilm


def contenders(scene: Scene) -> Iterator[tuple[str, Replay]]:
    row = scene.workload
    yield "default", through_shim(scene, finite_cache=True)
    if row in EXTRA:
        return
    yield "native", through_shim(scene, providers=["native"], fallback=False)
    yield "page 16", through_shim(Scene(replace(row, page_size=16), "cuda"))
    yield "int64", through_shim(Scene(replace(row, index_dtype="int64"), "cuda"))
    if row.name == "decode-ragged64":
        yield "wide table", through_shim(Scene(row, "cuda", table_width=-1))
    if peers.installed("fa2"):
        yield "fa2", checked(scene, peers.fa2_calls(scene))
    if peers.installed("fa4"):
        for splits in (0, 1) if row.op == "decode" else (1,):
            yield "fa4", checked(scene, peers.fa4_calls(scene, splits))


def measure(row: Workload) -> dict[str, Any]:
    scene = Scene(row, "cuda")
    names, replays = zip(*contenders(scene), strict=True)
    # In turns, so that the card's clock drifts alike for all.
    rounds = [[replay() for replay in replays] for _ in range(REPEATS)]
    times: dict[str, float] = {}
    for name, samples in zip(names, zip(*rounds, strict=True), strict=True):
        times[name] = min(round(statistics.median(samples), 2), times.get(name, float("inf")))
    with policy(finite_cache=True):
        decision = explain(operator_of(scene), *scene.arguments(scene.tables[0]))
    return {"op": row.op, "provider": decision.provider or "legacy", "kv_bytes": row.kv_bytes, "us": times}


def read_bandwidth() -> float:
    """TB/s of summing 4 GiB."""
    data = torch.randn(2**30, device="cuda")
    return data.nbytes / min(captured([data.sum])() for _ in range(3)) / 1e6


def summarise(results: dict[str, Any]) -> Iterator[str]:
    for op in ("decode", "prefill"):
        rows = [row["us"] for row in results.values() if row["op"] == op and "native" in row["us"]]
        pairs = [("default", ("fa2",)), ("native", ("fa2",)), ("native", ("fa4",)), ("default", ("fa2", "fa4"))]
        for ours, theirs in [*pairs, ("page 16", ("native",)), ("int64", ("native",))]:
            if rows and all(name in rows[0] for name in theirs):
                ratios = [min(row[name] for name in theirs) / row[ours] for row in rows]
                mean = statistics.geometric_mean(ratios)
                yield f"{op}: {ours} is {mean:.3f}x the speed of {' or '.join(theirs)}; worst row {min(ratios):.3f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="*")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)
    results = {}
    for row in [*read_workloads(), *EXTRA]:
        if fnmatch.fnmatchcase(row.name, options.only):
            results[row.name] = result = measure(row)
            times = "  ".join(f"{name} {time:.1f}" for name, time in result["us"].items())
            rate = row.kv_bytes / result["us"]["default"] / 1e6
            print(f"{row.name:22} on {result['provider']:6} {rate:.2f} TB/s  µs: {times}", flush=True)
    print(*summarise(results), sep="\n")
    if options.json:
        machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "triton": triton.__version__}
        report = {**machine, "read_tb_per_s": round(read_bandwidth(), 3), "rows": results}
        options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
