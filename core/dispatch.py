"""Decide once per call description, and run the kept plan from then on."""

import contextlib
import warnings
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from torch.compiler import is_compiling

from .arguments import describe_call, normalise, refuse_gradients
from .call import Call
from .compiling import CompiledOperator
from .decision import Decision, Refusals
from .errors import InvalidCallError, ProviderRefusedError
from .guards import guard_for
from .keys import key_function
from .operation import Operation
from .plan import Plan, guarded, hazards_of, is_harmful, staged, with_clone
from .policy import Policy, current
from .reasons import Reason
from .signature import parameters_of
from .views import Arguments, Runner

PLAN_LIMIT = 2048
"""Plans kept per operator; the oldest makes room."""

_GUARD_ATTEMPTS = 4
"""A guard also fails when a thread's modes change, as on entering `inference_mode`, so it is worth rebuilding."""

Contract = Callable[..., Operation]

_reported: set[tuple[str, str]] = set()


class Choice(NamedTuple):
    decision: Decision
    prepare: Callable[[], Runner]


class Explained(BaseException):
    """Carries the decision out of a call made by `explain`, before anything runs."""

    def __init__(self, decision: Decision) -> None:
        self.decision = decision


def report_once(provider: str, problem: str) -> None:
    """Warn, once per process, that a provider has let us down."""
    if (provider, problem) not in _reported and len(_reported) < PLAN_LIMIT:
        _reported.add((provider, problem))
        warnings.warn(f"infinishim skips provider {provider}: {problem}", RuntimeWarning, stacklevel=1)


def _remember(cache: OrderedDict[Any, Any], key: Hashable, value: Any) -> None:
    cache[key] = value
    if len(cache) > PLAN_LIMIT:
        with contextlib.suppress(KeyError):  # another thread cleared it
            cache.popitem(last=False)


class Dispatcher(ABC):
    """One operator: its contract, its plans and its face for torch.compile. Subclasses say where calls go.

    Args:
        name: Qualified and unique.
        contract: See `core.signature`.
        renamed: This operator's names for parameters that the contract calls otherwise.
        forward_only: Raise for an input that needs gradients, instead of detaching it as upstream does.
    """

    def __init__(
        self,
        name: str,
        contract: Contract,
        *,
        renamed: Mapping[str, str] | None = None,
        forward_only: bool = False,
    ) -> None:
        self.name = name
        self.contract = contract
        self.parameters = parameters_of(contract, renamed or {})
        self._forward_only = forward_only
        self._key = key_function(self.parameters)
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._recent: Plan | None = None
        self._struck: OrderedDict[Call, Refusals] = OrderedDict()
        self._compiled = CompiledOperator(name, self.parameters, self._run)

    @abstractmethod
    def choose(self, call: Call, operation: Operation, policy: Policy, struck: Refusals) -> Choice:
        """Decide where a valid call goes, passing over the providers in `struck`."""

    def call(self, args: Arguments) -> None:
        """Run the operator on arguments in the contract's order."""
        if is_compiling():
            self._trace(args, "")
        else:
            self._run(args, "")

    def resolve(self, args: Arguments) -> tuple[Plan, Arguments]:
        """The plan for these arguments, and the arguments to run it on."""
        recent = self._recent
        if recent is not None and recent.guard is not None and recent.guard(args):
            return recent, args
        try:
            key, addresses = self._key(args)
            plan = self._plans.get(key)
        except (TypeError, RuntimeError):  # an unhashable or unreadable argument, which `normalise` names
            plan = None
        guardable = plan is recent  # no guard passes arguments that need normalising, or that may overlap
        if plan is None:
            plan, args, addresses = self._resolve_slowly(args)
            guardable = False
        self._recent = plan
        for output, other, low, high in plan.hazards:
            if low < addresses[output] - addresses[other] < high:
                guardable = False
                specs = plan.call.values[output], plan.call.values[other]
                if is_harmful(self.parameters[output], *specs, addresses[output] - addresses[other]):
                    return staged(self.resolve(with_clone(args, output))[0], *specs), args
        if guardable and plan.guards_built < _GUARD_ATTEMPTS:
            plan.guards_built += 1
            plan.guard = guard_for(self.parameters, plan, args)
        return plan, args

    def describe(self, args: Arguments) -> tuple[Call, Operation]:
        """Describe and validate normalised arguments."""
        call = describe_call(self.name, self.parameters, args)
        return call, self.contract(*call.values)

    def strike(self, call: Call, decision: Decision, error: Exception) -> None:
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

    def clear_cache(self) -> None:
        self._plans.clear()
        self._struck.clear()
        self._recent = None

    def _resolve_slowly(self, args: Arguments) -> tuple[Plan, Arguments, tuple[int, ...]]:
        try:
            if self._forward_only:
                refuse_gradients(self.parameters, args)
            args = normalise(self.parameters, args)
            key, addresses = self._key(args)
            plan = self._plans.get(key)
            if plan is None:
                plan = self._plan(*self.describe(args), current())
                _remember(self._plans, key, plan)
        except InvalidCallError as error:
            raise InvalidCallError(f"{self.name.rpartition('.')[2]}: {error}") from None
        return plan, args, addresses

    def _plan(self, call: Call, operation: Operation, policy: Policy) -> Plan:
        decision, prepare = self.choose(call, operation, policy, self._struck.get(call, {}) if self._struck else {})
        if policy.explaining:
            raise Explained(decision)
        if call.device == "meta":
            raise InvalidCallError(f"{call.tensors[0].name} is on meta; needs a device that holds values")
        try:
            run = operation.prepare_trivial() or prepare()
        except ProviderRefusedError as error:
            self.strike(call, decision, error)
            return self._plan(call, operation, policy)
        run = guarded(run, call, operation, decision, policy)
        return Plan(call, policy, decision, run, hazards_of(self.parameters, call))

    def _trace(self, args: Arguments, site: str) -> None:
        if self._forward_only:
            refuse_gradients(self.parameters, args)
        self._compiled.trace(args, site)

    def _run(self, args: Arguments, site: str) -> None:
        """Run for real: eagerly, or from a compiled graph, which names its call site as "path:line"."""
        plan, ready = self.resolve(args)
        try:
            plan.run(ready)
        except ProviderRefusedError as error:
            self.strike(plan.call, plan.decision, error)
            self._run(args, site)
