"""Ask the router what it would do, with real arguments or with a recorded description."""

from collections.abc import Callable
from typing import Any

from infinishim.canonical.targets import target_named
from infinishim.core import policy
from infinishim.core.call import Call, LiveValue
from infinishim.core.decision import Decision
from infinishim.core.errors import InvalidCallError
from infinishim.core.operation import Operation
from infinishim.core.signature import Parameter
from infinishim.core.specs import TensorSpec
from infinishim.dispatch.dispatcher import dry_run
from infinishim.routing.operators import route_named

_DESCRIBED_AS: dict[str, type | tuple[type, ...]] = {
    "tensor": TensorSpec, "int": int, "float": (float, int), "bool": bool, "str": str, "ints": tuple, "dtype": str,
}  # fmt: skip


def explain(fn: Callable[..., Any], /, *args: Any, target: str | None = None, **kwargs: Any) -> Decision:
    """The decision for `fn(*args, **kwargs)` under the current policy. Nothing runs, warns or is counted.

    Args:
        fn: An operator of `infinishim.compat` or `infinishim.canonical`.
        target: A provider's name, or "infiniops" for upstream's canonical contract. The answer is then as
            if its package and device were present, and "legacy" if it would refuse the call.

    Raises:
        InvalidCallError, NoProviderError: if the call itself would.
    """
    operator = getattr(fn, "_self_stand_in", fn)  # where `install` wrapped upstream's own function
    if not str(getattr(operator, "__module__", "")).startswith(("infinishim.compat.", "infinishim.canonical.")):
        raise TypeError(f"fn is {fn!r}; needs an operator of infinishim.compat or infinishim.canonical")
    if target is not None:
        target_named(target)
    with dry_run(as_if=target) as decisions:
        operator(*args, **kwargs)
    if not decisions:
        raise TypeError(f"fn is {fn!r}, which routes nothing; needs an operator")
    return decisions[0]


def _fits(parameter: Parameter, value: Any) -> bool:
    if "live" in parameter.marks:
        return isinstance(value, LiveValue)
    return parameter.optional if value is None else isinstance(value, _DESCRIBED_AS[parameter.kind])


def operation_of(call: Call) -> Operation:
    """What a recorded call asked for. Raises `ValueError` for a call that this release rejects."""
    route = route_named(call.operator)
    names = tuple(parameter.name for parameter in route.operator.parameters)
    if call.names != names or not all(map(_fits, route.operator.parameters, call.values)):
        raise InvalidCallError(f"the recorded arguments of {call.operator} do not fit its signature {names}")
    return route.operator.contract(*call.values)


def replay(call: Call, target: str, *, finite_cache: bool = False) -> Decision:
    """The decision for a recorded call on `target`. Raises as `operation_of` does."""
    settings = policy.Policy().but(as_if=target, finite_cache=finite_cache)
    return route_named(call.operator).chooser.choose(call, operation_of(call), settings, {}).decision
