"""The decision between the canonical and the legacy route."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from infinishim.canonical.providers.infiniops.call import OpsCall
from infinishim.canonical.providers.infiniops.library import would_clash
from infinishim.canonical.providers.infiniops.limits import LIMITS
from infinishim.canonical.providers.registry import UPSTREAM, status
from infinishim.canonical.ranking import LAST_RESORT
from infinishim.canonical.selection import no_provider, off_target, select
from infinishim.core.call import Call
from infinishim.core.decision import Decision, Refusals
from infinishim.core.operation import Operation
from infinishim.core.policy import BY_FIXTURE, Policy
from infinishim.core.reasons import Reason
from infinishim.core.views import Arguments
from infinishim.dispatch.dispatcher import Choice
from infinishim.kernels.attention import Attention
from infinishim.kernels.cache_write import CacheWrite
from infinishim.legacy.operator import legacy_choice
from infinishim.routing.catalogue import OPS, Entry

ToCanonical = Callable[..., Operation | Sequence[Reason]]
"""From a valid legacy call's specs: its replacement's operation on views of them, or why views do not suffice."""

Respell = Callable[..., tuple[Any, ...]]
"""From a valid legacy call's specs: the arguments of upstream's own replacement, as `OpsCall` holds them."""

_NO_REPLACEMENT = Reason(
    "no-replacement", "the operator has no canonical replacement; needs one", "keep this call on legacy"
)
_NO_PROVIDERS = Reason("policy", "the policy names no provider; needs at least one", "set `providers`, or unset it")
_SLOWER = Reason(
    "last-resort",
    "only plain torch takes the call, and upstream has a legacy kernel for it; needs a provider for the device",
    "install a provider for this device, or an InfiniOps that has the replacement",
)
_OTHER_TOKENS = Reason(
    "last-resort",
    "it would draw other tokens than upstream's legacy sampler; needs upstream's canonical one",
    "install an InfiniOps that has the replacement",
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
    respell: Respell | None = None
    upstream: Upstream | None = None

    def choose(self, call: Call, operation: Operation, policy: Policy, struck: Refusals) -> Choice:
        has_legacy = self.entry.kind != "current"
        canonical = self._canonical(call, operation, policy) if has_legacy else operation
        choice, missed = None, False
        if self.entry.module == OPS and policy.as_if is None and not would_clash():
            status(UPSTREAM)  # imports what the program itself would have, but for the stand-in
        if isinstance(canonical, Operation):
            spelled = self._spelled(call, canonical)
            refusals = off_target(canonical, call.platform, policy, spelled)
            missed = bool(refusals)
            if not missed:
                choice, refusals = select(canonical, call.platform, policy, struck, spelled)
        else:
            refusals = {"canonical": tuple(canonical)}
        if policy.as_if is not None:
            return choice or Choice(Decision("legacy", None, refusals), lambda: operation.prepare_torch(call.platform))
        if missed and self._is_flash_attention_upstream(operation):
            has_legacy = False
        upstream = self._upstream_for(call, policy) if has_legacy else None
        if choice and upstream and (reason := _yields_to_upstream(choice.decision, operation, call, policy)):
            refusals = {**refusals, str(choice.decision.provider): (reason,)}
            choice = None
        if choice:
            return choice
        if not (has_legacy and policy.fallback):
            raise no_provider(call, refusals, has_legacy, policy.target if missed else None)
        if upstream:
            return Choice(Decision("legacy", None, refusals, upstream=True), lambda: upstream.run)
        return legacy_choice(operation, call.platform, refusals)

    def _canonical(self, call: Call, operation: Operation, policy: Policy) -> Operation | Sequence[Reason]:
        if self.entry.replacement is None:
            return (_NO_REPLACEMENT,)
        if policy.providers == () and policy.as_if is None:
            return (BY_FIXTURE if policy.by_fixture else _NO_PROVIDERS,)
        return self.to_canonical(*call.values) if self.to_canonical else operation

    def _spelled(self, call: Call, canonical: Operation) -> OpsCall | None:
        if self.respell and self.entry.replacement:
            return OpsCall(self.entry.replacement, self.respell(*call.values), canonical)
        is_upstreams = self.entry.module == OPS and self.entry.name in LIMITS
        return OpsCall(self.entry.name, call.values, canonical) if is_upstreams else None

    def _upstream_for(self, call: Call, policy: Policy) -> Upstream | None:
        """Upstream's legacy kernel, if it takes the call. It makes no promise of batch invariance."""
        if self.upstream is None or policy.batch_invariant:
            return None
        return self.upstream if self.upstream.accepts(call) else None

    def _is_flash_attention_upstream(self, operation: Operation) -> bool:
        """On a paged cache, InfiniCore's `mha_*` have no legacy kernel that would take what a target refuses."""
        return self.entry.twin is None and isinstance(operation, Attention) and operation.table is not None


def _yields_to_upstream(decision: Decision, operation: Operation, call: Call, policy: Policy) -> Reason | None:
    """Why upstream's legacy kernel should run instead of a provider that the policy has not named."""
    if decision.provider == UPSTREAM or decision.provider in (policy.providers or ()):
        return None
    if not operation.comparable:
        return _OTHER_TOKENS
    # On a CPU, torch is what attention and its cache write are written in: no kernel is being passed over.
    at_home = isinstance(operation, Attention | CacheWrite) and not call.platform.is_accelerator
    return _SLOWER if decision.provider == LAST_RESORT and policy.fallback and not at_home else None
