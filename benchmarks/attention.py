"""Device time of legacy calls through the shim, beside whichever peers are installed. Needs an NVIDIA GPU.

python benchmarks/attention.py [--only 'decode-*'] [--json FILE]
"""

import argparse
import fnmatch
import json
import statistics
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import peers
import torch
from comparing import Replay, checked, in_turns, machine, strongest_peers, through_shim

from infinishim.cli.measuring.scene import Scene
from infinishim.cli.measuring.timers import captured
from infinishim.cli.measuring.workloads import Workload, read_workloads

PEERS = ("fa3", "flashinfer", "fa2", "fa4")


def workloads() -> Iterator[Workload]:
    """The built-in ones, and their two longest prefills again with heads of 256."""
    built_in = read_workloads()
    yield from built_in
    for row in built_in:
        if max(row.kv_lens) == 8192 and row.op == "prefill":
            yield replace(row, name=row.name.replace("-", "-d256-", 1), heads=16, kv_heads=2, head_dim=256)


def contenders(row: Workload) -> Iterator[tuple[str, Replay]]:
    scene = Scene(row, "cuda")
    for each, suffix in ((scene, ""), (Scene(replace(row, page_size=16), "cuda"), " page 16")):
        yield f"native{suffix}", through_shim(each, providers=["native"], fallback=False)
        yield from ((name + suffix, checked(each, calls)) for name, calls in strongest_peers(each))
    yield "legacy int64", through_shim(Scene(replace(row, index_dtype="int64"), "cuda"))
    if peers.installed("fa3"):
        yield "shim on fa3", through_shim(scene, providers=["fa3"], fallback=False, finite_cache=True)
    if peers.installed("fa2"):
        yield "fa2", checked(scene, peers.fa2_calls(scene))
    if peers.installed("fa4"):
        for splits in (0, 1) if row.op == "decode" else (1,):
            yield "fa4", checked(scene, peers.fa4_calls(scene, splits))


def read_bandwidth() -> float:
    """TB/s of summing 4 GiB."""
    data = torch.randn(2**30, device="cuda")
    return data.nbytes / min(captured([data.sum])() for _ in range(3)) / 1e6


def summarise(results: dict[str, Any]) -> Iterator[str]:
    for op in ("decode", "prefill"):
        rows = [row["us"] for row in results.values() if row["op"] == op]
        for suffix in ("", " page 16"):
            if rows and (names := [name + suffix for name in PEERS if name + suffix in rows[0]]):
                speeds = [min(row[name] for name in names) / row[f"native{suffix}"] for row in rows]
                mean = statistics.geometric_mean(speeds)
                yield f"{op}{suffix}: native is {mean:.3f}x the best peer of each row; worst {min(speeds):.3f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="*")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)
    results = {}
    for row in workloads():
        if fnmatch.fnmatchcase(row.name, options.only):
            times = in_turns(contenders(row))
            results[row.name] = {"op": row.op, "kv_bytes": row.kv_bytes, "us": times}
            print(f"{row.name:28} µs:", ", ".join(f"{name} {time:.1f}" for name, time in times.items()), flush=True)
    print(*summarise(results), sep="\n")
    if options.json:
        report = {**machine(), "read_tb_per_s": round(read_bandwidth(), 3), "rows": results}
        options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
