"""Run torch work on a stream that the caller names by its raw handle."""

import contextlib
from typing import Any

import torch

from ..core.errors import InvalidCallError


def current_handle(device: torch.device | str) -> int:
    """The raw handle of torch's current stream on `device`; 0 on a CPU."""
    kind = str(device).partition(":")[0]
    return 0 if kind == "cpu" else getattr(getattr(torch, kind).current_stream(device), f"{kind}_stream")


def on_stream(handle: int | None, device: str) -> contextlib.AbstractContextManager[Any]:
    """A context whose current stream on `device` is `handle`: 0 is the default one, None changes nothing."""
    if handle is not None and (type(handle) is not int or handle < 0):
        raise InvalidCallError(f"stream is {handle!r}; needs a raw handle such as Stream.cuda_stream, or 0")
    kind = device.partition(":")[0]
    if handle is None or kind in ("cpu", "meta"):
        return contextlib.nullcontext()
    if current_handle(device) == handle:
        return contextlib.nullcontext()
    backend = getattr(torch, kind)
    return backend.stream(backend.ExternalStream(handle, device) if handle else backend.default_stream(device))
