"""Host time of one eager decode call with the ledger on, and the router's share of it.

python benchmarks/host_time.py

Without a GPU it measures the router alone.
"""

import itertools
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import replace

import peers
import torch

from infinishim.cli.measuring.scene import Scene
from infinishim.cli.measuring.workloads import Workload
from infinishim.compat.infini import ops
from infinishim.core.operation import do_nothing
from infinishim.routing import policy
from infinishim.routing.ledger.counting import LEDGER

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROW = Workload("decode-4x1k", "decode", 32, 8, 128, (1,) * 4, (1024,) * 4)
BURST = 200
"""Few enough calls never to fill the launch queue, which would make the host wait."""


def settle() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def host_times(calls: dict[str, Callable[[], object]], rounds: int = 51) -> dict[str, float]:
    """Median microseconds per call, the contenders taking turns."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _, (name, call) in itertools.product(range(rounds), calls.items()):
        settle()
        start = time.perf_counter()
        for _ in range(BURST):
            call()
        samples[name].append((time.perf_counter() - start) / BURST * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


def timed(call: Callable[[], object]) -> float:
    settle()
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6


def legacy_call(scene: Scene) -> Callable[[], None]:
    q, k, v, table, lens, _, scale, out = scene.arguments(scene.tables[0])
    return lambda: ops.paged_attention_infinilm(q, k, v, table, lens, None, scale, out)


def router_share() -> None:
    """The whole stand-in with its kernel taken out, beside the least that any router must read."""
    scene = Scene(replace(ROW, heads=8), DEVICE)
    args = scene.arguments(scene.tables[0])
    scene.route.dispatcher.resolve(args)[0].run = do_nothing
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]

    def metadata() -> object:
        return [(each.shape, each.stride(), each.dtype, each.device, each.data_ptr() % 16) for each in tensors]

    times = host_times({"router": legacy_call(scene), "metadata": metadata})
    print(f"router alone: {times['router']:.2f} µs; six tensors' metadata: {times['metadata']:.2f} µs; ", end="")
    print(f"ratio {times['router'] / times['metadata']:.2f}")


def whole_calls() -> None:
    scene = Scene(ROW, DEVICE)
    print(f"first decode call: {timed(legacy_call(scene)) / 1e6:.2f} s")
    prefill = Scene(replace(ROW, op="prefill", q_lens=(300,) * 4), DEVICE)
    print(f"first prefill call: {timed(prefill.calls(ops.paged_attention_prefill_infinilm)[0]) / 1e6:.2f} s")
    calls = {
        "shim, decode": legacy_call(scene),
        "shim, prefill": prefill.calls(ops.paged_attention_prefill_infinilm)[0],
    }
    if peers.installed("fa2"):
        calls["FA2's public function, views made beforehand"] = peers.fa2_calls(scene)[0]
    for name, microseconds in host_times(calls).items():
        print(f"{name}: {microseconds:.1f} µs")
    if peers.installed("fa2"):
        with policy(providers=["fa2"], fallback=False):
            print(f"shim on fa2: {host_times({'fa2': legacy_call(scene)})['fa2']:.1f} µs")
    unseen = [Scene(replace(ROW, q_lens=(1,) * batch, kv_lens=(300,) * batch), DEVICE) for batch in range(5, 26)]
    times = [timed(legacy_call(each)) for each in unseen]
    print(f"a decode call with a new batch size: {statistics.median(times):.0f} µs (slowest {max(times):.0f})")


def main() -> None:
    warnings.simplefilter("ignore", DeprecationWarning)
    with tempfile.TemporaryDirectory() as folder, LEDGER.recording(folder), torch.inference_mode():
        if DEVICE == "cuda":
            os.environ["TRITON_CACHE_DIR"] = os.path.join(folder, "triton")  # so that first calls compile
            whole_calls()
        router_share()


if __name__ == "__main__":
    main()
