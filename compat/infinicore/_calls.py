"""What every entry point does with the three kinds of tensor: torch's, the stand-in's and upstream's."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch.compiler import is_compiling

from infinishim.compat.infinicore import _bridge
from infinishim.compat.infinicore.graph import RECORDING
from infinishim.compat.infinicore.tensor import Tensor
from infinishim.core.policy import current
from infinishim.core.views import Arguments
from infinishim.dispatch.foreign import as_torch, looks_like_tensor
from infinishim.routing.route import Route

AnyTensor: TypeAlias = Any
"""A `torch.Tensor` or an `infinicore.Tensor`, the stand-in's or upstream's."""

_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter, type(None), bool, int, float})
_CALLERS_DEPTH = 3  # `submit`, the entry point, its caller


def submit(route: Route, args: Arguments, queued: bool = True) -> None:
    """Run an entry point's call, or put it in the graph that is being recorded if it is one that is `queued`."""
    if is_compiling():
        route.call(args)
        return
    given = args
    if not _PLAIN.issuperset(map(type, args)):
        args = tuple([arg._underlying if isinstance(arg, Tensor) else arg for arg in args])
        upstream = _bridge.installed()
        if upstream is not None and any(isinstance(arg, upstream.Tensor) for arg in args):
            if queued and _bridge.is_recording(upstream) and not current().dry_run:
                route.dispatcher.resolve(args)
                raise RuntimeError(
                    f"InfiniCore is recording a graph, which would miss this call; "
                    f"needs upstream's own {route.operator.name}"
                )
            _bridge.run_ours(upstream, route, args)
            return
    if queued and RECORDING.graph is not None and not current().dry_run:
        route.dispatcher.resolve(args)  # an invalid call fails now, at its own line
        RECORDING.graph._steps.append(lambda: submit(route, given))
    else:
        route.call(args, None, None, _CALLERS_DEPTH)


def shape_of(tensor: AnyTensor) -> Sequence[int]:
    """Empty for what is no tensor: the contract has the words for that."""
    return getattr(tensor, "shape", ())


def allocate(like: AnyTensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> AnyTensor:
    """A contiguous tensor of the kind, device and (by default) dtype of `like`; None if that is no tensor."""
    if isinstance(like, torch.Tensor):
        return like.new_empty(shape, dtype=dtype)
    if isinstance(like, Tensor):
        return Tensor(like._underlying.new_empty(shape, dtype=dtype))
    upstream = _bridge.installed()
    if upstream is not None and isinstance(like, upstream.Tensor):
        # Upstream must own the memory, because its views would drop a reference to torch's.
        element = like.dtype if dtype is None else _bridge.dtype_of(upstream, dtype)
        return upstream.empty(list(shape), dtype=element, device=like.device)
    return Tensor(as_torch(like).new_empty(shape, dtype=dtype)) if looks_like_tensor(like) else None


def attention_output(q: AnyTensor, v: AnyTensor) -> AnyTensor:
    """q's shape with v's head size."""
    return allocate(q, (*shape_of(q)[:-1], *shape_of(v)[-1:]))
