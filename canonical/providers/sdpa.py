"""Plain torch, on any device."""

from collections.abc import Iterable

import torch

from infinishim.canonical.limits import contract_limits, write_contract_limits
from infinishim.canonical.providers.provider import Implementation, Provider
from infinishim.core.operation import Operation
from infinishim.core.platform import CPU, Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import Runner
from infinishim.dispatch.modes import writing_anywhere
from infinishim.kernels.attention import Attention
from infinishim.kernels.attention.operation import OPTIONS as ATTENTION_OPTIONS
from infinishim.kernels.cache_write import CacheWrite
from infinishim.kernels.cache_write.operation import OPTIONS as WRITE_OPTIONS


def _prepare(op: Operation, platform: Platform) -> Runner:
    return writing_anywhere(op.prepare_torch(platform))


def _costs(op: Operation, platform: Platform) -> Iterable[Reason]:
    return op.torch_costs(platform)


PROVIDER = Provider(
    "sdpa",
    "plain torch, on any device",
    {
        Attention: Implementation(_prepare, (contract_limits,), (_costs,), ATTENTION_OPTIONS),
        CacheWrite: Implementation(_prepare, (write_contract_limits,), (_costs,), WRITE_OPTIONS),
        Operation: Implementation(_prepare, (), (_costs,)),
    },
    CPU,
    lambda: f"torch {torch.__version__}",
    verified="CPU, H100",
)
