"""Ask providers in order, and keep every objection."""

from collections.abc import Sequence
from typing import NamedTuple

from infinishim.canonical.providers import registry
from infinishim.canonical.providers.provider import Implementation, Provider, apply_rules
from infinishim.canonical.ranking import default_order
from infinishim.canonical.targets import target_named
from infinishim.core.call import Call
from infinishim.core.decision import Decision, Refusals, refusal_lines
from infinishim.core.errors import NoProviderError, ProviderRefusedError
from infinishim.core.operation import Operation
from infinishim.core.platform import Platform
from infinishim.core.policy import Policy
from infinishim.core.reasons import Reason
from infinishim.core.views import Runner
from infinishim.dispatch.dispatcher import Choice, report_once


class Selection(NamedTuple):
    choice: Choice | None
    """None if every provider refused."""
    refusals: Refusals


def select(operation: Operation, platform: Platform, policy: Policy, struck: Refusals) -> Selection:
    """The first provider that accepts. Unless the policy names them, one that copies or syncs waits its turn."""
    if policy.as_if is not None:
        return _select_for_target(operation, target_named(policy.as_if), policy)
    named = _named_order(operation, policy)
    refusals: dict[str, tuple[Reason, ...]] = {}
    costly = None
    for name in named or default_order(operation, platform, policy):
        if name in struck:
            refusals[name] = struck[name]
            continue
        provider = registry.provider(name)
        if not (provider or named):
            continue
        implementation = provider and provider.implementation_of(operation)
        if provider and not implementation:
            continue
        reasons, costs = _ask(name, implementation, operation, platform, policy) if implementation else ((), ())
        # Importing a package can take seconds, so it is left alone while the rules refuse anyway.
        if (named or not reasons) and (problem := registry.status(name).problem):
            reasons += (Reason("unavailable", problem, f"install {name}; `infinishim info` has the details"),)
        if reasons or not implementation:
            refusals[name] = reasons
            continue
        choice = _accept(Decision("canonical", name, dict(refusals), costs), implementation, operation, platform)
        if named or not costs:
            return Selection(choice, refusals)
        costly = costly or choice
    return Selection(costly, refusals)


def _named_order(operation: Operation, policy: Policy) -> Sequence[str]:
    """The policy's providers, unless none of them has anything to say about this kind of operation."""
    names = policy.providers or ()
    registry.require_known(names)
    providers = map(registry.provider, names)
    return names if any(not found or found.implementation_of(operation) for found in providers) else ()


def _select_for_target(operation: Operation, target: Provider, policy: Policy) -> Selection:
    """As on the target's device, where the usual providers serve the operations that it does not have."""
    candidates = [target]
    if not target.implementation_of(operation):
        candidates = list(filter(None, map(registry.provider, default_order(operation, target.platform, policy))))
    refusals: dict[str, tuple[Reason, ...]] = {}
    for provider in candidates:
        if implementation := provider.implementation_of(operation):
            reasons, costs = _ask(provider.name, implementation, operation, target.platform, policy)
            if not reasons:
                decision = Decision("canonical", provider.name, dict(refusals), costs)
                return Selection(_accept(decision, implementation, operation, target.platform), refusals)
            refusals[provider.name] = reasons
    return Selection(None, refusals)


def _ask(
    name: str, implementation: Implementation, operation: Operation, platform: Platform, policy: Policy
) -> tuple[tuple[Reason, ...], tuple[Reason, ...]]:
    """A provider's objections or, if it has none, its costs. A rule that raises is an objection."""
    try:
        reasons = implementation.objections(operation, platform)
        if policy.finite_cache:
            reasons = tuple(reason for reason in reasons if reason.code != "nan-leak")
        return reasons, () if reasons else apply_rules(implementation.costs, operation, platform)
    except Exception as error:
        problem = f"a rule raised {type(error).__name__}: {error}"
        report_once(name, problem)
        return (Reason("unavailable", problem, f"report this to the authors of {name}"),), ()


def _accept(decision: Decision, implementation: Implementation, operation: Operation, platform: Platform) -> Choice:
    def prepare() -> Runner:
        try:
            return implementation.prepare(operation, platform)
        except (RuntimeError, MemoryError):  # a refusal already, the device's error, or out of memory
            raise
        except Exception as error:
            raise ProviderRefusedError(f"preparing a call raised {type(error).__name__}: {error}") from error

    return Choice(decision, prepare)


def no_provider(call: Call, refusals: Refusals, has_legacy: bool) -> NoProviderError:
    """The error for a call that every provider refused and that may not fall back."""
    name = call.operator.rpartition(".")[2]
    lines = [
        f"no canonical provider accepts this {name} call" + (", and legacy fallback is off." if has_legacy else "."),
        *(f"  {line}" for line in call.layout()),
        *refusal_lines(refusals),
        "Change these inputs, or allow " + ("legacy fallback." if has_legacy else "another provider."),
    ]
    return NoProviderError("\n".join(lines))


def choose_provider(call: Call, operation: Operation, policy: Policy, struck: Refusals) -> Choice:
    """For an operator of `infinishim.canonical`, which has no legacy implementation to fall back to."""
    choice, refusals = select(operation, call.platform, policy, struck)
    if choice is None:
        raise no_provider(call, refusals, has_legacy=False)
    return choice
