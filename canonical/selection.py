"""Ask providers in order, and keep every objection."""

from collections.abc import Sequence
from typing import NamedTuple

from infinishim.canonical.providers import infiniops, registry
from infinishim.canonical.providers.infiniops import library
from infinishim.canonical.providers.infiniops.call import OpsCall
from infinishim.canonical.providers.provider import Implementation, Provider, apply_rules
from infinishim.canonical.providers.registry import UPSTREAM
from infinishim.canonical.ranking import default_order, with_upstream
from infinishim.canonical.targets import target_named
from infinishim.core.call import Call
from infinishim.core.decision import Decision, Refusals, refusal_lines
from infinishim.core.errors import NoProviderError, ProviderRefusedError
from infinishim.core.operation import Operation
from infinishim.core.options import unsupported
from infinishim.core.platform import Platform
from infinishim.core.policy import Policy, current
from infinishim.core.reasons import Reason
from infinishim.core.views import Runner
from infinishim.dispatch.dispatcher import Choice, report_once


class Selection(NamedTuple):
    choice: Choice | None
    """None if every provider refused."""
    refusals: Refusals


class _Terms(NamedTuple):
    objections: tuple[Reason, ...] = ()
    costs: tuple[Reason, ...] = ()
    notes: tuple[Reason, ...] = ()


def select(
    operation: Operation, platform: Platform, policy: Policy, struck: Refusals, spelled: OpsCall | None = None
) -> Selection:
    """The first provider that accepts. Unless the policy names them, one that copies or syncs waits its turn.

    `spelled` is the call in upstream's words, for an operation that does not say which operator it is.
    """
    if policy.as_if is not None:
        return _select_for_target(target_named(policy.as_if), operation, policy, spelled)
    named = _named_order(operation, policy, spelled)
    refusals: dict[str, tuple[Reason, ...]] = {}
    costly = None
    for name in named or with_upstream(default_order(operation, platform, policy), operation):
        if name in struck:
            refusals[name] = struck[name]
            continue
        provider, asked = registry.provider(name), _as_asked(name, operation, spelled)
        if not (provider or named):
            continue
        implementation = provider and provider.implementation_of(asked)
        if provider and not implementation:
            continue
        if name == UPSTREAM and not _upstream_is_there(import_it=bool(named)) and not named:
            continue
        reasons = _objections(name, implementation, asked, platform, policy) if implementation else ()
        if name == UPSTREAM:
            reasons = _with_upstreams_contract(reasons, operation, platform, policy)
        # Importing a package can take seconds, so it is left alone while the rules refuse anyway.
        if (named or not reasons) and (problem := registry.status(name).problem):
            reasons += (Reason("unavailable", problem, f"install {name}; `infinishim info` has the details"),)
        if reasons or not implementation:
            refusals[name] = reasons
            continue
        reasons, costs, notes = _terms(name, implementation, asked, platform, policy)
        if reasons:
            refusals[name] = reasons
            continue
        decision = Decision("canonical", name, dict(refusals), costs, notes=notes)
        choice = _accept(decision, implementation, asked, platform)
        if named or not costs:
            return Selection(choice, refusals)
        costly = costly or choice
    return Selection(costly, refusals)


def off_target(operation: Operation, platform: Platform, policy: Policy, spelled: OpsCall | None = None) -> Refusals:
    """Why the call is outside the contract of the policy's target. Empty if it is inside, or there is none."""
    if policy.target is None or policy.as_if is not None:
        return {}
    choice, refusals = _select_for_target(target_named(policy.target), operation, policy, spelled)
    if choice is None:
        return refusals
    if policy.target == UPSTREAM and (reasons := tuple(infiniops.operator_limits(spelled or operation, platform))):
        return {UPSTREAM: reasons}  # its kernel for this very device asks more
    return {}


def _upstream_is_there(import_it: bool) -> bool:
    """Its rules ask the library. That is not imported unasked, as its runtime can clash with an InfiniCore's."""
    if library.imported() and registry.status(UPSTREAM).problem:  # it has been imported since
        registry.status.cache_clear()
    return bool(import_it or library.imported()) and not registry.status(UPSTREAM).problem


def _with_upstreams_contract(
    reasons: tuple[Reason, ...], operation: Operation, platform: Platform, policy: Policy
) -> tuple[Reason, ...]:
    """The target's objections, and then those of the provider that are of another kind."""
    contract = target_named(UPSTREAM).implementation_of(operation)
    first = contract.objections(operation, platform) if contract else ()
    if policy.batch_invariant and not getattr(operation, "batch_invariant", False):
        first += (unsupported("batch_invariant"),)
    known = {reason.code for reason in first}
    return (*first, *(reason for reason in reasons if reason.code not in known))


def _as_asked(name: str, operation: Operation, spelled: OpsCall | None) -> Operation:
    return spelled if spelled and name == UPSTREAM else operation


def _named_order(operation: Operation, policy: Policy, spelled: OpsCall | None) -> Sequence[str]:
    """The policy's providers, unless none of them has anything to say about this kind of operation."""
    names = policy.providers or ()
    registry.require_known(names)
    for name in names:
        provider = registry.provider(name)
        if not provider or provider.implementation_of(_as_asked(name, operation, spelled)):
            return names
    return ()


def _select_for_target(target: Provider, operation: Operation, policy: Policy, spelled: OpsCall | None) -> Selection:
    """As on the target's device, where the usual providers serve the operations that it does not have."""
    candidates = [target]
    if not target.implementation_of(operation):
        candidates = list(filter(None, map(registry.provider, default_order(operation, target.platform, policy))))
    refusals: dict[str, tuple[Reason, ...]] = {}
    for provider in candidates:
        if implementation := provider.implementation_of(operation):
            reasons = _objections(provider.name, implementation, operation, target.platform, policy)
            if provider.name == UPSTREAM and not reasons:
                reasons = tuple(infiniops.operator_limits(spelled or operation, target.platform))
            if not reasons:
                reasons, costs, _ = _terms(provider.name, implementation, operation, target.platform, policy)
            if not reasons:
                decision = Decision("canonical", provider.name, dict(refusals), costs)
                return Selection(_accept(decision, implementation, operation, target.platform), refusals)
            refusals[provider.name] = reasons
    return Selection(None, refusals)


def _objections(
    name: str, implementation: Implementation, operation: Operation, platform: Platform, policy: Policy
) -> tuple[Reason, ...]:
    try:
        reasons = implementation.objections(operation, platform)
        return tuple(reason for reason in reasons if not (policy.finite_cache and reason.code == "nan-leak"))
    except Exception as error:
        return _faulty(name, error)


def _terms(
    name: str, implementation: Implementation, operation: Operation, platform: Platform, policy: Policy
) -> _Terms:
    """What an accepted call costs. That can depend on the provider's build, so its package is loaded first."""
    try:
        notes = () if policy.as_if else apply_rules(implementation.notes, operation, platform)
        return _Terms((), apply_rules(implementation.costs, operation, platform), notes)
    except Exception as error:
        return _Terms(_faulty(name, error))


def _faulty(name: str, error: Exception) -> tuple[Reason, ...]:
    """A rule that raises is an objection."""
    problem = f"a rule raised {type(error).__name__}: {error}"
    report_once(name, problem)
    return (Reason("unavailable", problem, f"report this to the authors of {name}"),)


def _accept(decision: Decision, implementation: Implementation, operation: Operation, platform: Platform) -> Choice:
    def prepare() -> Runner:
        try:
            return implementation.prepare(operation, platform)
        except (RuntimeError, MemoryError):  # a refusal already, the device's error, or out of memory
            raise
        except Exception as error:
            raise ProviderRefusedError(f"preparing a call raised {type(error).__name__}: {error}") from error

    return Choice(decision, prepare)


def no_provider(call: Call, refusals: Refusals, has_legacy: bool, target: str | None = None) -> NoProviderError:
    """The error for a call that may not fall back, and that every provider refused, or else `target` did."""
    name = call.operator.rpartition(".")[2]
    problem, advice = f"no canonical provider accepts this {name} call", "allow another provider"
    if target is not None:
        problem, advice = f"this {name} call is outside the contract of the target {target}", "unset the target"
    lines = [
        problem + (", and legacy fallback is off." if has_legacy else "."),
        *(f"  {line}" for line in call.layout()),
        *refusal_lines(refusals),
        f"Change these inputs, or {'allow legacy fallback' if has_legacy else advice}.",
    ]
    if has_legacy and current().by_fixture:
        lines[-1] = "Change these inputs: the test asks for both routes."
    return NoProviderError("\n".join(lines))


def choose_provider(call: Call, operation: Operation, policy: Policy, struck: Refusals) -> Choice:
    """For an operator of `infinishim.canonical`, which has no legacy implementation to fall back to."""
    if missed := off_target(operation, call.platform, policy):
        raise no_provider(call, missed, has_legacy=False, target=policy.target)
    choice, refusals = select(operation, call.platform, policy, struck)
    if choice is None:
        raise no_provider(call, refusals, has_legacy=False)
    return choice
