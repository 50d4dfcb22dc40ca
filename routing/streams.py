"""Run torch work on a stream that the caller names by its raw handle."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from infinishim.core.errors import InvalidCallError

_UNCHANGED = contextlib.nullcontext()


@functools.cache
def _handle_reader(device: torch.device | str) -> Callable[[], int] | None:
    """Reads the handle of torch's current stream on `device`. None for a device without streams."""
    device = torch.device(device)
    if device.type in ("cpu", "meta"):
        return None
    if device.type == "cuda" and device.index is not None:
        # Legacy callers name a stream on every call, and building a `Stream` takes microseconds.
        return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)
    backend = getattr(torch, device.type)
    return lambda: getattr(backend.current_stream(device), f"{device.type}_stream")


def current_handle(device: torch.device | str) -> int:
    """The raw handle of torch's current stream on `device`; 0 on a CPU."""
    read = _handle_reader(device)
    return 0 if read is None else read()


def on_stream(handle: int | None, device: str) -> contextlib.AbstractContextManager[Any]:
    """A context whose current stream on `device` is `handle`: 0 is the default one, None changes nothing."""
    if handle is None:
        return _UNCHANGED
    if type(handle) is not int or handle < 0:
        raise InvalidCallError(f"stream is {handle!r}; needs a raw handle such as Stream.cuda_stream, or 0")
    read = _handle_reader(device)
    if read is None or read() == handle:
        return _UNCHANGED
    backend = getattr(torch, device.partition(":")[0])
    return backend.stream(backend.ExternalStream(handle, device) if handle else backend.default_stream(device))
