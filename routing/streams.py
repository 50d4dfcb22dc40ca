"""Run torch work on a stream that the caller names by its raw handle."""

import contextlib
from typing import Any

import torch

from infinishim.core.errors import InvalidCallError
from infinishim.dispatch.stream_handles import handle_reader

_UNCHANGED = contextlib.nullcontext()


def current_handle(device: torch.device | str) -> int:
    """The raw handle of torch's current stream on `device`; 0 on a CPU."""
    read = handle_reader(device)
    return 0 if read is None else read()


def on_stream(handle: int | None, device: str) -> contextlib.AbstractContextManager[Any]:
    """A context whose current stream on `device` is `handle`: 0 is the default one, None changes nothing."""
    if handle is None:
        return _UNCHANGED
    if type(handle) is not int or handle < 0:
        raise InvalidCallError(f"stream is {handle!r}; needs a raw handle such as Stream.cuda_stream, or 0")
    read = handle_reader(device)
    if read is None or read() == handle:
        return _UNCHANGED
    backend = getattr(torch, device.partition(":")[0])
    return backend.stream(backend.ExternalStream(handle, device) if handle else backend.default_stream(device))
