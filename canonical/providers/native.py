"""The project's own Triton kernels."""

from collections.abc import Iterable, Iterator

from infinishim.canonical.limits import contract_limits, write_contract_limits
from infinishim.canonical.providers.provider import Implementation, Provider, Rule
from infinishim.canonical.providers.rules import runs_on
from infinishim.core.operation import Operation, TritonOperation
from infinishim.core.platform import H100, Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import Runner
from infinishim.kernels.attention import Attention
from infinishim.kernels.attention.operation import OPTIONS as ATTENTION_OPTIONS
from infinishim.kernels.cache_write import CacheWrite
from infinishim.kernels.cache_write.operation import OPTIONS as WRITE_OPTIONS

_ampere_or_later = runs_on("nvidia", (8, 0))


def _device(op: Operation, platform: Platform) -> Iterator[Reason]:
    interpreted = platform.triton and not platform.is_accelerator
    if not interpreted:
        yield from _ampere_or_later(op, platform)


def _prepare(op: TritonOperation, platform: Platform) -> Runner:
    return op.prepare_triton(platform)


def _notes(op: TritonOperation, platform: Platform) -> Iterable[Reason]:
    return op.triton_notes(platform)


def load_triton() -> str:
    import triton

    return f"Triton {triton.__version__}"


def triton_implementations(device: Rule) -> dict[type[Operation], Implementation]:
    """The shared kernels, on the devices that the rule accepts."""
    return {
        Attention: Implementation(_prepare, (device, contract_limits), options=ATTENTION_OPTIONS, notes=(_notes,)),
        CacheWrite: Implementation(_prepare, (device, write_contract_limits), options=WRITE_OPTIONS),
        TritonOperation: Implementation(_prepare, (device,)),
    }


PROVIDER = Provider(
    "native",
    "infinishim's Triton kernels",
    triton_implementations(_device),
    H100,
    load_triton,
    verified="H100, H200",
)
