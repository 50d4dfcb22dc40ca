"""The project's own Triton kernels."""

from collections.abc import Iterator

from ...core.operation import Operation, TritonOperation
from ...core.platform import H100, Platform
from ...core.reasons import Reason
from ...core.views import Runner
from ...kernels.attention import Attention
from ...kernels.cache_write import CacheWrite
from ..limits import attention_limits, cache_write_limits
from .provider import Implementation, Provider, Rule
from .rules import runs_on

_ampere_or_later = runs_on("nvidia", (8, 0))


def _device(op: Operation, platform: Platform) -> Iterator[Reason]:
    interpreted = platform.triton and not platform.is_accelerator
    if not interpreted:
        yield from _ampere_or_later(op, platform)


def _prepare(op: TritonOperation, platform: Platform) -> Runner:
    return op.prepare_triton(platform)


def load_triton() -> str:
    import triton

    return f"Triton {triton.__version__}"


def triton_implementations(device: Rule) -> dict[type[Operation], Implementation]:
    """The shared kernels, on the devices that the rule accepts."""
    return {
        Attention: Implementation(_prepare, (device, attention_limits)),
        CacheWrite: Implementation(_prepare, (device, cache_write_limits)),
        TritonOperation: Implementation(_prepare, (device,)),
    }


PROVIDER = Provider(
    "native",
    "infinishim's Triton kernels",
    triton_implementations(_device),
    H100,
    load_triton,
    verified="H100",
)
