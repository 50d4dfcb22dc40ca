"""The current device, its stream and graph recording. The stand-in's stream is torch's current one."""

from typing import Any

import torch

from infinishim.compat.infinicore.device import device as Device
from infinishim.compat.infinicore.graph import RECORDING, Graph
from infinishim.routing.streams import current_handle


def _accelerator_in_use() -> Any:
    """`torch.cuda` or its like, unless nothing has run there yet: a sync must not be what starts the device."""
    accelerator = torch.accelerator.current_accelerator()
    backend = accelerator and getattr(torch, accelerator.type)
    return backend if backend and getattr(backend, "is_initialized", backend.is_available)() else None


def set_device(device: Device | str) -> None:
    """Make `device` the current one of its type, for torch too."""
    chosen = Device(device)._underlying
    if chosen.type != "cpu":
        getattr(torch, chosen.type).set_device(chosen)


def get_stream() -> int:
    """The raw handle of the stream that operators run on; 0 without an accelerator."""
    backend = _accelerator_in_use()
    return current_handle(backend.current_stream().device) if backend else 0


def sync_stream() -> None:
    if backend := _accelerator_in_use():
        backend.current_stream().synchronize()


def sync_device() -> None:
    if backend := _accelerator_in_use():
        backend.synchronize()


def is_graph_recording() -> bool:
    return RECORDING.graph is not None


def start_graph_recording(device: Device | None = None) -> None:
    """Queue this thread's operator calls instead of running them. Prefill and sampling still run at once."""
    if is_graph_recording():
        raise RuntimeError("a graph is being recorded already; call stop_graph_recording() first")
    if device is not None:
        set_device(device)
    RECORDING.graph = Graph()


def stop_graph_recording() -> Graph:
    graph, RECORDING.graph = RECORDING.graph, None
    if graph is None:
        raise RuntimeError("no graph is being recorded; call start_graph_recording() first")
    return graph
