"""Check calls on one scene, capture each in a graph, and time them against each other."""

import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import peers
import torch
import triton

from infinishim.cli.measuring.scene import Scene
from infinishim.cli.measuring.timers import REPEATS, captured
from infinishim.compat.infini import ops
from infinishim.routing import policy

Replay = Callable[[], float]


def checked(scene: Scene, calls: list[Any]) -> Replay:
    error = scene.error_of(calls[0])
    if not error <= scene.tolerance:
        raise RuntimeError(f"{scene.workload.name}: wrong answer, off by {error}")
    replay = captured(calls)
    return lambda kept=(scene, calls): replay()  # the graph needs their memory


def operator_of(scene: Scene) -> Callable[..., None]:
    return ops.paged_attention_infinilm if scene.workload.op == "decode" else ops.paged_attention_prefill_infinilm


def through_shim(scene: Scene, **settings: Any) -> Replay:
    with policy(**settings):
        return checked(scene, scene.calls(operator_of(scene)))


def strongest_peers(scene: Scene) -> Iterator[tuple[str, peers.Calls]]:
    """Each way to call FlashAttention 3 and FlashInfer, of those that are installed."""
    for name, variants in (("fa3", peers.fa3_variants), ("flashinfer", peers.flashinfer_variants)):
        if peers.installed(name):
            yield from ((name, calls) for calls in variants(scene))


def in_turns(contenders: Iterable[tuple[str, Replay]]) -> dict[str, float]:
    """Each name's median in µs, or the best of its several. They take turns, so that clock drift hits all alike."""
    names, replays = zip(*contenders, strict=True)
    rounds = [[replay() for replay in replays] for _ in range(REPEATS)]
    times: dict[str, float] = {}
    for name, samples in zip(names, zip(*rounds, strict=True), strict=True):
        times[name] = min(round(statistics.median(samples), 2), times.get(name, float("inf")))
    return times


def machine() -> dict[str, str]:
    return {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "triton": triton.__version__}
