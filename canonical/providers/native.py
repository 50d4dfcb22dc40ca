"""The project's own Triton kernels."""

from collections.abc import Iterator

from infinishim.canonical.limits import attention_limits, cache_write_limits
from infinishim.canonical.providers.provider import Implementation, Provider, Rule
from infinishim.canonical.providers.rules import runs_on
from infinishim.core.operation import Operation, TritonOperation
from infinishim.core.platform import H100, Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import Runner
from infinishim.kernels.attention.operation import OPTIONS, Attention
from infinishim.kernels.cache_write import CacheWrite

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
        Attention: Implementation(_prepare, (device, attention_limits), options=OPTIONS),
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
