"""The order in which providers are asked when the policy names none."""

from ..core.operation import Operation
from ..core.platform import Platform
from ..core.policy import Policy
from ..core.tuning import architecture
from ..kernels.attention import Attention
from .providers import registry

LAST_RESORT = "sdpa"

# A provider that has never run is absent from a vendor's list if one that has run is on it.
_BY_VENDOR = {"nvidia": ("native", "fa2", "fa4", "fla"), "ascend": ("ascend",), "iluvatar": ("iluvatar",)}

# From `infinishim bench`, host time included; docs/performance.md has the figures.
_MEASURED: dict[tuple[str, str], tuple[str, ...]] = {}


def kind_of(op: Attention) -> str:
    """The class of call that an order is measured for. Lengths are values, so it goes by shapes."""
    if op.query_tokens <= op.batch:
        return "decode-small" if op.batch < 16 else "decode-large"
    return "prefill-small" if op.query_tokens < 2048 else "prefill-large"


def default_order(operation: Operation, platform: Platform, policy: Policy) -> tuple[str, ...]:
    order = _BY_VENDOR.get(platform.vendor, ())
    if isinstance(operation, Attention):
        key = architecture(platform), kind_of(operation)
        tuned = [name for name in dict(policy.tuning).get(key, ()) if name in registry.names()]
        order = (*tuned, *_MEASURED.get(key, ()), *order)
    return tuple(dict.fromkeys((*order, *_plugins_for(platform), LAST_RESORT)))


def _plugins_for(platform: Platform) -> list[str]:
    """Plugins for this vendor that say they have run. Any other must be named."""
    plugins = filter(None, map(registry.provider, registry.plugin_names()))
    return [plugin.name for plugin in plugins if plugin.verified and plugin.platform.vendor == platform.vendor]
