"""The installed InfiniOps' own canonical operators. Selection adds the rules of the target of this name."""

from collections.abc import Iterable, Iterator

from infinishim.canonical.providers import fa2
from infinishim.canonical.providers.infiniops import attention, launch, library
from infinishim.canonical.providers.infiniops.call import OpsCall
from infinishim.canonical.providers.infiniops.limits import LIMITS, broken_limits
from infinishim.canonical.providers.provider import Implementation, Provider
from infinishim.canonical.providers.registry import UPSTREAM
from infinishim.core.errors import ProviderRefusedError
from infinishim.core.operation import Operation
from infinishim.core.options import unsupported
from infinishim.core.platform import H100, Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import Runner
from infinishim.kernels.attention import Attention
from infinishim.kernels.cache_write import CacheWrite

Served = Attention | CacheWrite | OpsCall


def operators(device_type: str) -> list[str]:
    """Those that the imported build has a kernel for on a kind of device."""
    names = sorted({*LIMITS, "flash_attn_varlen_func", "flash_attn_with_kvcache"})
    return [name for name in names if library.kernel(name, device_type)]


def _spelled(op: Served) -> OpsCall:
    return op if isinstance(op, OpsCall) else attention.spell(op)


def operator_limits(op: Operation, platform: Platform) -> Iterable[Reason]:
    """The objections of the very operator that would take a call, beyond those of the target's rules."""
    return broken_limits(_spelled(op), platform) if isinstance(op, CacheWrite | OpsCall) else ()


def _rules(op: Served, platform: Platform) -> Iterable[Reason]:
    call = _spelled(op)
    reasons = list(operator_limits(op, platform))
    if isinstance(op, Attention):  # upstream hands it to FlashAttention 2
        reasons += fa2.PROVIDER.implementations[Attention].objections(op, platform)
        if op.table is None and op.cu_q is not None and op.kv_lens is not None:
            reasons.append(unsupported(f"{op.kv_lens.name} with packed keys"))
    if library.imported() and not library.kernel(call.name, platform.device_type):
        message = f"the installed InfiniOps has no {call.name} for {platform.vendor}; needs a build that has"
        reasons.append(Reason("unavailable", message, f"build InfiniOps with {call.name}"))
    return reasons


def _costs(op: Attention, platform: Platform) -> Iterator[Reason]:
    yield Reason("copy", f"computes into a temporary, and copies that to {op.out.name}")
    if op.cu_q is not None and op.kv_lens is not None:
        yield Reason("copy", "sums the lengths into a new tensor of key offsets")


def _prepare(op: Served, platform: Platform) -> Runner:
    call = _spelled(op)
    kernel = library.kernel(call.name, platform.device_type)
    if kernel is None:
        raise ProviderRefusedError("InfiniOps is no longer imported")
    return launch.prepare(call, kernel)


PROVIDER = Provider(
    UPSTREAM,
    "the installed InfiniOps' canonical operators",
    {
        Attention: Implementation(_prepare, (_rules,), (_costs,), fa2.OPTIONS),
        CacheWrite: Implementation(_prepare, (_rules,)),
        OpsCall: Implementation(_prepare, (_rules,)),
    },
    H100,
    library.load,
    verified="CPU",
)
