"""Run torch work on a stream that the caller names by its raw handle."""

import contextlib
from typing import Any

import torch

from ..core.errors import InvalidCallError


def on_stream(handle: int | None, device: str) -> contextlib.AbstractContextManager[Any]:
    """A context whose current stream on `device` is `handle`: 0 is the default one, None changes nothing."""
    if handle is not None and (type(handle) is not int or handle < 0):
        raise InvalidCallError(f"stream is {handle!r}; needs a raw handle such as Stream.cuda_stream, or 0")
    kind = device.partition(":")[0]
    if handle is None or kind in ("cpu", "meta"):
        return contextlib.nullcontext()
    backend = getattr(torch, kind)
    if getattr(backend.current_stream(device), f"{kind}_stream") == handle:
        return contextlib.nullcontext()
    return backend.stream(backend.ExternalStream(handle, device) if handle else backend.default_stream(device))
