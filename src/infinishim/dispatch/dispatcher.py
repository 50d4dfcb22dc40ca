"""Decide once per call description, and run the kept plan from then on."""

import contextlib
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch.compiler import is_compiling

from infinishim.core.call import Call
from infinishim.core.decision import Decision, Refusals
from infinishim.core.errors import InvalidCallError, ProviderRefusedError
from infinishim.core.operation import Operation
from infinishim.core.policy import Policy, current, scoped
from infinishim.core.reasons import Reason
from infinishim.core.views import Arguments, Runner
from infinishim.dispatch.arguments import normalise, refuse_gradients
from infinishim.dispatch.compiling import CompiledOperator
from infinishim.dispatch.guards import guard_for
from infinishim.dispatch.keys import key_function
from infinishim.dispatch.operator import Operator
from infinishim.dispatch.plan import Plan, hazards_of, is_harmful, staged, with_clone, with_value_checks

PLAN_LIMIT = 2048
"""Plans kept per operator; the oldest makes room."""

_GUARD_ATTEMPTS = 4
"""A guard also fails when a thread's modes change, as on entering `inference_mode`, so it is worth rebuilding."""

_reported: set[tuple[str, str]] = set()
_decisions: ContextVar[list[Decision]] = ContextVar("infinishim_decisions")


class Choice(NamedTuple):
    decision: Decision
    prepare: Callable[[], Runner]


Choose = Callable[[Call, Operation, Policy, Refusals], Choice]
"""Decides where a valid call goes, passing over the providers that have refused it at run time."""

Execute = Callable[[Plan, Arguments, Any, Any], object]
"""Runs a plan on its arguments. It also gets the call's site and stream, which the dispatcher only hands on."""


def report_once(provider: str, problem: str) -> None:
    """Warn, once per process, that a provider has let us down."""
    if (provider, problem) not in _reported and len(_reported) < PLAN_LIMIT:
        _reported.add((provider, problem))
        warnings.warn(f"infinishim skips provider {provider}: {problem}", RuntimeWarning, stacklevel=1)


@contextlib.contextmanager
def dry_run(**policy: Any) -> Iterator[list[Decision]]:
    """In this block, calls run nothing. Each adds its decision, under the policy so changed, to the list."""
    token = _decisions.set([])
    try:
        with scoped(dry_run=True, **policy):
            yield _decisions.get()
    finally:
        _decisions.reset(token)


def _remember(cache: OrderedDict[Any, Any], key: Hashable, value: Any) -> None:
    cache[key] = value
    if len(cache) > PLAN_LIMIT:
        with contextlib.suppress(KeyError):  # another thread cleared it
            cache.popitem(last=False)


def _just_run(plan: Plan, args: Arguments, site: Any, stream: Any) -> None:
    plan.run(args)


class Dispatcher:
    """One operator's plans, and its face for torch.compile."""

    def __init__(self, operator: Operator, choose: Choose, execute: Execute = _just_run) -> None:
        self.operator = operator
        self._choose, self._execute = choose, execute
        self._key = key_function(operator.parameters)
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._recent: Plan | None = None
        self._struck: OrderedDict[Call, Refusals] = OrderedDict()
        self._compiled = CompiledOperator(operator.name, operator.parameters, self.run)

    def call(self, args: Arguments) -> None:
        """Run the operator, or put it in the graph that is being compiled. Arguments are in the contract's order."""
        if is_compiling():
            self.trace(args, "")
        else:
            self.run(args)

    def trace(self, args: Arguments, site: str) -> None:
        """Put a call into the graph that is being compiled. When the graph runs, `run` gets `site` back."""
        if self.operator.forward_only:
            refuse_gradients(self.operator.parameters, args)
        self._compiled.trace(args, site)

    def run(self, args: Arguments, site: Any = None, stream: Any = None) -> None:
        """Run a call, on one provider after another while they refuse it. This is the hot path."""
        while True:
            plan, ready = self._recent, args
            if plan is None or not plan.guard(args):
                if current().dry_run:
                    _decisions.get().append(self._decide(args))
                    return
                plan, ready = self.resolve(args)
            try:
                self._execute(plan, ready, site, stream)
                return
            except ProviderRefusedError as error:
                self._strike(plan.call, plan.decision, error)

    def resolve(self, args: Arguments) -> tuple[Plan, Arguments]:
        """The plan for these arguments, and the arguments to run it on."""
        try:
            key, addresses = self._key(args)
            plan = self._plans.get(key)
        except (TypeError, RuntimeError):  # an unhashable or unreadable argument, which `normalise` names
            plan = None
        guardable = plan is self._recent  # no guard passes arguments that need normalising, or that may overlap
        if plan is None:
            plan, args, addresses = self._resolve_slowly(args)
            guardable = False
        self._recent = plan
        for output, other, low, high in plan.hazards:
            if low < addresses[output] - addresses[other] < high:
                guardable = False
                specs = plan.call.values[output], plan.call.values[other]
                if is_harmful(self.operator.parameters[output], *specs, addresses[output] - addresses[other]):
                    return staged(self.resolve(with_clone(args, output))[0], *specs), args
        if guardable and plan.guards_built < _GUARD_ATTEMPTS:
            plan.guards_built += 1
            plan.guard = guard_for(self.operator.parameters, plan, args)
        return plan, args

    def clear_cache(self) -> None:
        self._plans.clear()
        self._struck.clear()
        self._recent = None

    def _normalised(self, args: Arguments) -> Arguments:
        if self.operator.forward_only:
            refuse_gradients(self.operator.parameters, args)
        return normalise(self.operator.parameters, args)

    def _named(self, error: InvalidCallError) -> InvalidCallError:
        return InvalidCallError(f"{self.operator.name.rpartition('.')[2]}: {error}")

    def _choice(self, call: Call, operation: Operation, policy: Policy) -> Choice:
        struck = self._struck.get(call, {}) if self._struck else {}
        return self._choose(call, operation.under(policy), policy, struck)

    def _decide(self, args: Arguments) -> Decision:
        try:
            return self._choice(*self.operator.describe(self._normalised(args)), current()).decision
        except InvalidCallError as error:
            raise self._named(error) from None

    def _resolve_slowly(self, args: Arguments) -> tuple[Plan, Arguments, tuple[int, ...]]:
        try:
            args = self._normalised(args)
            key, addresses = self._key(args)
            plan = self._plans.get(key)
            if plan is None:
                plan = self._plan(*self.operator.describe(args), current())
                _remember(self._plans, key, plan)
        except InvalidCallError as error:
            raise self._named(error) from None
        return plan, args, addresses

    def _plan(self, call: Call, operation: Operation, policy: Policy) -> Plan:
        decision, prepare = self._choice(call, operation, policy)
        if call.device == "meta":
            raise InvalidCallError(f"{call.tensors[0].name} is on meta; needs a device that holds values")
        try:
            run = operation.prepare_trivial() or prepare()
        except ProviderRefusedError as error:
            self._strike(call, decision, error)
            return self._plan(call, operation, policy)
        run = with_value_checks(run, call, operation, decision, policy)
        return Plan(call, policy, decision, run, hazards_of(self.operator.parameters, call))

    def _strike(self, call: Call, decision: Decision, error: Exception) -> None:
        """Pass over the provider that has just refused this call."""
        if decision.provider is None:
            raise error
        reason = Reason("run-time-refusal", str(error), "install a full build of this provider")
        _remember(self._struck, call, {**self._struck.get(call, {}), decision.provider: (reason,)})
        for key, plan in list(self._plans.items()):
            if plan.decision is decision:
                self._plans.pop(key, None)
        self._recent = None
        report_once(decision.provider, str(error))
