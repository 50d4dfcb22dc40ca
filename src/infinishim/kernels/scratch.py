"""Memory that a call's launches share and that nothing outside the call sees."""

import math
from collections.abc import Iterable

import torch

from infinishim.core.call import LiveValue
from infinishim.core.specs import TensorSpec
from infinishim.core.views import Runner
from infinishim.kernels.launch import Steps


def scratch_spec(
    shape: tuple[int, ...], dtype: str, device: str, behind: Iterable[TensorSpec | LiveValue | None]
) -> TensorSpec:
    """A contiguous temporary, at the first position past all the specs that the launches use."""
    position = max([spec.position for spec in behind if spec is not None]) + 1
    strides = tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    return TensorSpec("scratch", position, shape, strides, dtype, getattr(torch, dtype).itemsize, device)


def with_scratch(spec: TensorSpec, *launches: Runner) -> Steps:
    """A runner that makes `launches` in order, with an uninitialised tensor for `spec` among the arguments."""
    return Steps(launches, [spec])
