"""Memory that a call's launches share and that nothing outside the call sees."""

import math
from collections.abc import Iterable

import torch

from infinishim.core.specs import TensorSpec
from infinishim.core.views import Arguments, Runner


def scratch_spec(shape: tuple[int, ...], dtype: str, device: str, behind: Iterable[TensorSpec | None]) -> TensorSpec:
    """A contiguous temporary, at the first position past all the specs that the launches use."""
    position = max([spec.position for spec in behind if spec is not None]) + 1
    strides = tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    return TensorSpec("scratch", position, shape, strides, dtype, getattr(torch, dtype).itemsize, device)


def with_scratch(spec: TensorSpec, *launches: Runner) -> Runner:
    """A runner that makes `launches` in order, with an uninitialised tensor for `spec` among the arguments.

    Every call takes its own from torch's caching allocator and hands it back. That allocator reuses a
    block only behind its stream's earlier work, and gives a graph under capture memory from the graph's
    own pool. So streams, threads and graphs never share scratch, and none is held between calls.
    """
    position, size = spec.position, spec.numel
    like = torch.empty(0, dtype=getattr(torch, spec.dtype), device=spec.device)
    allocate = like.new_empty

    def run(args: Arguments) -> None:
        args = (*args[:position], allocate(size))
        for launch in launches:
            launch(args)

    return run
