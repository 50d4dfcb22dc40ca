"""The raw handle of torch's current stream, for libraries that take one."""

import functools
from collections.abc import Callable

import torch


@functools.cache
def handle_reader(device: torch.device | str) -> Callable[[], int] | None:
    """Reads the handle of torch's current stream on `device`. None for a device without streams."""
    device = torch.device(device)
    if device.type in ("cpu", "meta"):
        return None
    if device.type == "cuda" and device.index is not None:
        # Legacy callers name a stream on every call, and building a `Stream` takes microseconds.
        return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)
    backend = getattr(torch, device.type)
    return lambda: getattr(backend.current_stream(device), f"{device.type}_stream")
