"""Timers. Each takes calls that are already warm, walks through them, and gives microseconds per call."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Calls = Sequence[Callable[[], object]]

REPEATS = 9
_WALK_SECONDS = 0.002
_PATIENCE_SECONDS = 0.5


def _walk(calls: Calls, device: str) -> float:
    start = time.perf_counter()
    for call in calls:
        call()
    if device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def _lengthened(calls: Calls, device: str) -> Calls:
    """The calls, repeated until a walk is long enough for its start and end not to matter."""
    _walk(calls, device)
    return list(calls) * max(1, round(_WALK_SECONDS / _walk(calls, device)))


def eager_time(calls: Calls, device: str) -> float:
    """Wall time of calls made back to back, so the slower of the host and the device sets it."""
    calls = _lengthened(calls, device)
    times: list[float] = []
    while len(times) < REPEATS and (len(times) < 3 or sum(times) < _PATIENCE_SECONDS):
        times.append(_walk(calls, device))
    return statistics.median(times) / len(calls) * 1e6


def captured(calls: Calls) -> Callable[[], float]:
    """Capture the calls in a CUDA graph. The result replays it once and gives the device time per call."""
    calls = _lengthened(calls, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def replay() -> float:
        graph.replay()  # keeps the device busy, so that launching the timed replay costs it nothing
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / len(calls) * 1e3

    return replay


def graph_time(calls: Calls) -> float:
    """Device time: the median of replays of one CUDA graph."""
    replay = captured(calls)
    return statistics.median(replay() for _ in range(REPEATS))
