"""The decision between the canonical and the legacy route."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from infinishim.canonical.ranking import LAST_RESORT
from infinishim.canonical.selection import no_provider, select
from infinishim.core.call import Call
from infinishim.core.decision import Decision, Refusals
from infinishim.core.operation import Operation
from infinishim.core.policy import BY_FIXTURE, Policy
from infinishim.core.reasons import Reason
from infinishim.core.views import Arguments
from infinishim.dispatch.dispatcher import Choice
from infinishim.legacy.operator import legacy_choice
from infinishim.routing.catalogue import Entry

ToCanonical = Callable[..., Operation | Sequence[Reason]]
"""From a valid legacy call's specs: its replacement's operation on views of them, or why views do not suffice."""

_NO_REPLACEMENT = Reason(
    "no-replacement", "the operator has no canonical replacement; needs one", "keep this call on legacy"
)
_NO_PROVIDERS = Reason("policy", "the policy names no provider; needs at least one", "set `providers`, or unset it")
_SLOWER = Reason(
    "last-resort",
    "plain torch is slower on this device than upstream's own kernel; needs a provider for the device",
    "install a provider for this device",
)


class Upstream(Protocol):
    """Upstream's own kernel for one operator, where upstream is installed."""

    def accepts(self, call: Call) -> bool:
        """Whether the call keeps to upstream's narrower contract, outside which it aborts the process."""

    def run(self, args: Arguments) -> None:
        """Run it on torch tensors in the contract's order, in order with torch's current stream."""


@dataclass
class Chooser:
    """Says where the calls of one operator go."""

    entry: Entry
    to_canonical: ToCanonical | None = None
    upstream: Upstream | None = None

    def choose(self, call: Call, operation: Operation, policy: Policy, struck: Refusals) -> Choice:
        has_legacy = self.entry.kind != "current"
        canonical = self._canonical(call, operation, policy) if has_legacy else operation
        if isinstance(canonical, Operation):
            choice, refusals = select(canonical, call.platform, policy, struck)
        else:
            choice, refusals = None, {"canonical": tuple(canonical)}
        if policy.as_if is not None:
            return choice or Choice(Decision("legacy", None, refusals), lambda: operation.prepare_torch(call.platform))
        may_fall_back = has_legacy and policy.fallback
        upstream = self.upstream if may_fall_back and self.upstream and self.upstream.accepts(call) else None
        if choice and upstream and _is_last_resort(choice.decision, call, policy):
            choice, refusals = None, {**refusals, LAST_RESORT: (_SLOWER,)}
        if choice:
            return choice
        if not may_fall_back:
            raise no_provider(call, refusals, has_legacy)
        if upstream:
            return Choice(Decision("legacy", None, refusals, upstream=True), lambda: upstream.run)
        return legacy_choice(operation, call.platform, refusals)

    def _canonical(self, call: Call, operation: Operation, policy: Policy) -> Operation | Sequence[Reason]:
        if self.entry.replacement is None:
            return (_NO_REPLACEMENT,)
        if policy.providers == () and policy.as_if is None:
            return (BY_FIXTURE if policy.by_fixture else _NO_PROVIDERS,)
        return self.to_canonical(*call.values) if self.to_canonical else operation


def _is_last_resort(decision: Decision, call: Call, policy: Policy) -> bool:
    unnamed = LAST_RESORT not in (policy.providers or ())
    return decision.provider == LAST_RESORT and unnamed and call.platform.is_accelerator and bool(decision.costs)
