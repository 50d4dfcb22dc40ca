"""Share tensors with an installed InfiniCore, and keep its stream in order with torch's."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch

from infinishim.compat.aliases import is_stand_in
from infinishim.core.views import Arguments
from infinishim.dispatch.foreign import as_torch
from infinishim.routing.route import Route
from infinishim.routing.streams import current_handle

_originals: ContextVar[dict[int, Any]] = ContextVar("originals")
"""During a call, upstream's own tensors by the id of their torch views."""

_views: WeakKeyDictionary[Any, torch.Tensor] = WeakKeyDictionary()
"""An upstream tensor never changes its layout, and reading that takes longer than routing a call."""

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def installed() -> Any:
    """Upstream's `infinicore`, if the program has imported it."""
    module = sys.modules.get("infinicore")
    return module if not is_stand_in(module) and hasattr(module, "Tensor") else None


def is_recording(upstream: Any) -> bool:
    """Whether upstream is queueing operators for a graph. Releases without graphs never are."""
    return hasattr(upstream, "is_graph_recording") and upstream.is_graph_recording()


def dtype_of(upstream: Any, dtype: torch.dtype) -> Any:
    """Upstream's dtype of the same name, or None."""
    return getattr(upstream, str(dtype).removeprefix("torch."), None)


def _view_of(tensor: Any) -> torch.Tensor:
    try:
        view = _views[tensor]
        if view.data_ptr() == tensor.data_ptr():
            return view
    except (KeyError, TypeError):  # new, or of a class that cannot be a weak key
        pass
    view = as_torch(tensor)
    with contextlib.suppress(TypeError):
        _views[tensor] = view
    return view


def lend(upstream: Any, tensor: torch.Tensor) -> Any:
    """An upstream tensor over the memory of `tensor`, valid while that lives."""
    original = _originals.get({}).get(id(tensor))
    if original is not None:
        return original
    return upstream.strided_from_blob(
        tensor.data_ptr(),
        list(tensor.shape),
        list(tensor.stride()),
        dtype=dtype_of(upstream, tensor.dtype),
        device=upstream.device(tensor.device.type, tensor.device.index or 0),
    )


def handle_in(stream: object) -> int | None:
    """The raw handle in what upstream's `get_stream` returns, if it is a kind of pointer that we can read."""
    if stream is None or isinstance(stream, int):
        return stream or 0
    if type(stream).__name__ == "PyCapsule":
        return _capsule_pointer(stream, _capsule_name(stream))
    return None


def _stream_of(upstream: Any, device: torch.device) -> int | None:
    """The handle of upstream's stream on `device`, if torch can work with it."""
    if device.type != "cuda":
        return None
    if torch.cuda.device_count() > 1:  # it answers for its current device
        upstream.set_device(upstream.device(device.type, device.index))
    return handle_in(upstream.get_stream())


@functools.lru_cache(maxsize=64)
def _as_torch_stream(handle: int, device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)


def _torch_waits(upstream: Any, device: torch.device, handle: int | None) -> None:
    if handle is None:
        upstream.sync_stream()
    elif handle != current_handle(device):
        torch.cuda.current_stream(device).wait_stream(_as_torch_stream(handle, device))


def _upstream_waits(device: torch.device, handle: int | None) -> None:
    if handle is None:
        if device.type != "cpu":
            getattr(torch, device.type).current_stream(device).synchronize()
    elif handle != current_handle(device):
        _as_torch_stream(handle, device).wait_stream(torch.cuda.current_stream(device))


def run_theirs(upstream: Any, device: torch.device, work: Callable[[], object]) -> None:
    """Do `work`, which upstream puts on its own stream, as if it were on torch's current one."""
    handle = _stream_of(upstream, device)
    _upstream_waits(device, handle)
    work()
    _torch_waits(upstream, device, handle)


def run_ours(upstream: Any, route: Route, args: Arguments) -> None:
    """Route a call that has upstream's tensors among its arguments, as if it ran on upstream's stream."""
    try:
        views = tuple([_view_of(arg) if isinstance(arg, upstream.Tensor) else arg for arg in args])
    except TypeError:
        route.dispatcher.resolve(args)  # names the argument that torch cannot view
        raise
    originals, mixed = {}, False
    for view, arg in zip(views, args, strict=True):
        if view is not arg:
            originals[id(view)], device = arg, view.device
        elif isinstance(arg, torch.Tensor):
            mixed = True
    handle = _stream_of(upstream, device)
    token = _originals.set(originals)
    try:
        if handle is None or mixed:
            _torch_waits(upstream, device, handle)
            route.call(views)
            _upstream_waits(device, handle)
        else:
            route.call(views, handle)
    finally:
        _originals.reset(token)
