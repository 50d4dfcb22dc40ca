"""The order in which providers are asked when the policy names none."""

import math

from infinishim.canonical.providers import registry
from infinishim.core.operation import Operation
from infinishim.core.platform import Platform
from infinishim.core.policy import Policy
from infinishim.core.tuning import architecture
from infinishim.kernels.attention import Attention

LAST_RESORT = "sdpa"

# A provider that has never run is absent from a vendor's list if one that has run is on it.
_BY_VENDOR = {"nvidia": ("native", "fa2", "fa4", "fa3", "fla"), "ascend": ("ascend",), "iluvatar": ("iluvatar",)}


def kind_of(op: Attention) -> str:
    """The class of call that an order is measured for. Lengths are values, so it goes by shapes."""
    if op.query_tokens <= op.batch:
        return "decode-small" if op.batch < 16 else "decode-large"
    if op.query_tokens < 2048:
        return "prefill-small"
    return "prefill-long" if op.query_tokens >= 512 * op.batch and _likely_keys(op) >= 8192 else "prefill-large"


def _likely_keys(op: Attention) -> int:
    """Keys per sequence: at most what its table, the caller's bound and its share of the pool allow."""
    share_of_pool = math.prod(op.k.shape[:-2]) // max(op.batch, 1)
    return min(op.capacity, op.max_k or op.capacity, share_of_pool)


def default_order(operation: Operation, platform: Platform, policy: Policy) -> tuple[str, ...]:
    order = _BY_VENDOR.get(platform.vendor, ())
    if isinstance(operation, Attention):
        key = architecture(platform), kind_of(operation)
        tuned = [name for name in dict(policy.tuning).get(key, ()) if name in registry.names()]
        order = (*tuned, *order)
    return tuple(dict.fromkeys((*order, *_plugins_for(platform), LAST_RESORT)))


def with_upstream(order: tuple[str, ...], operation: Operation) -> tuple[str, ...]:
    """`order` with an installed InfiniOps before plain torch. Its samplers lead, as no other draws their tokens."""
    if not operation.comparable:
        return tuple(dict.fromkeys((registry.UPSTREAM, *order)))
    at = order.index(LAST_RESORT)
    return tuple(dict.fromkeys((*order[:at], registry.UPSTREAM, *order[at:])))


def _plugins_for(platform: Platform) -> list[str]:
    """Plugins for this vendor that say they have run. Any other must be named."""
    plugins = filter(None, map(registry.provider, registry.plugin_names()))
    return [plugin.name for plugin in plugins if plugin.verified and plugin.platform.vendor == platform.vendor]
