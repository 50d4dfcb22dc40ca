"""Plain torch, on any device."""

from collections.abc import Iterable

import torch

from infinishim.canonical.limits import attention_limits, cache_write_limits
from infinishim.canonical.providers.provider import Implementation, Provider
from infinishim.core.operation import Operation
from infinishim.core.platform import CPU, Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import Runner
from infinishim.dispatch.modes import writing_anywhere
from infinishim.kernels.attention.operation import OPTIONS, Attention
from infinishim.kernels.cache_write import CacheWrite


def _prepare(op: Operation, platform: Platform) -> Runner:
    return writing_anywhere(op.prepare_torch(platform))


def _costs(op: Operation, platform: Platform) -> Iterable[Reason]:
    return op.torch_costs(platform)


PROVIDER = Provider(
    "sdpa",
    "plain torch, on any device",
    {
        Attention: Implementation(_prepare, (attention_limits,), (_costs,), OPTIONS),
        CacheWrite: Implementation(_prepare, (cache_write_limits,), (_costs,)),
        Operation: Implementation(_prepare, (), (_costs,)),
    },
    CPU,
    lambda: f"torch {torch.__version__}",
    verified="CPU, H100",
)
