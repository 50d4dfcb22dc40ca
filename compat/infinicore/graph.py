"""Recorded operator calls."""

import threading
from collections.abc import Callable


class Graph:
    """The calls made while recording. It replays them one by one, and is not a device graph."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def run(self) -> None:
        """Make the calls, on whatever their tensors hold now."""
        for step in self._steps:
            step()


class _Recording(threading.local):
    graph: Graph | None = None


RECORDING = _Recording()
