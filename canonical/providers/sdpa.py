"""Plain torch, on any device."""

from collections.abc import Iterable

import torch

from ...core.inference import writing_anywhere
from ...core.operation import Operation
from ...core.platform import CPU, Platform
from ...core.reasons import Reason
from ...core.views import Runner
from ...kernels.attention import Attention
from ...kernels.cache_write import CacheWrite
from ..limits import attention_limits, cache_write_limits
from .provider import Implementation, Provider


def _prepare(op: Operation, platform: Platform) -> Runner:
    return writing_anywhere(op.prepare_torch(platform))


def _costs(op: Operation, platform: Platform) -> Iterable[Reason]:
    return op.torch_costs(platform)


PROVIDER = Provider(
    "sdpa",
    "plain torch, on any device",
    {
        Attention: Implementation(_prepare, (attention_limits,), (_costs,)),
        CacheWrite: Implementation(_prepare, (cache_write_limits,), (_costs,)),
        Operation: Implementation(_prepare, (), (_costs,)),
    },
    CPU,
    lambda: f"torch {torch.__version__}",
    verified="CPU, H100",
)
