"""Device time of `native` on drawn shapes, against the best of FlashAttention 3 and FlashInfer. Needs a Hopper GPU.

python benchmarks/sweep.py [--first SEED] [--count N] [--json FILE]
"""

import argparse
import json
import statistics
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from comparing import checked, in_turns, machine, strongest_peers, through_shim
from shapes import sweep

from infinishim.cli.measuring.scene import Scene
from infinishim.cli.measuring.workloads import Workload


def measure(row: Workload) -> dict[str, Any]:
    scene = Scene(row, "cuda")
    ours = through_shim(scene, providers=["native"], fallback=False)
    times = in_turns([("native", ours), *((name, checked(scene, calls)) for name, calls in strongest_peers(scene))])
    best = min((time for name, time in times.items() if name != "native"), default=float("nan"))
    return {"op": row.op, "us": times, "speed": round(best / times["native"], 3)}


def summarise(results: dict[str, Any]) -> Iterator[str]:
    for op in ("decode", "prefill"):
        if speeds := {name: row["speed"] for name, row in results.items() if row["op"] == op}:
            mean, worst = statistics.geometric_mean(speeds.values()), min(speeds, key=speeds.__getitem__)
            yield f"{op}: {mean:.3f}x the best peer over {len(speeds)} rows; worst {speeds[worst]:.3f}x, {worst}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--first", type=int, default=6000, help="the kernels were tuned on seeds below 6000, and from 10000 on"
    )
    parser.add_argument("--count", type=int, default=96)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)
    results = {}
    for row in sweep(options.first, options.count):
        results[row.name] = result = measure(row)
        times = "  ".join(f"{name} {time:.1f}" for name, time in result["us"].items())
        print(f"{row.name:52} {result['speed']:.2f}x  µs: {times}", flush=True)
        if options.json:
            options.json.write_text(json.dumps({**machine(), "rows": results}, indent=1) + "\n")
    print(*summarise(results), sep="\n")


if __name__ == "__main__":
    main()
