"""A decision, ready to run."""

import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from infinishim.core.aliasing import overlaps
from infinishim.core.call import Call
from infinishim.core.decision import Decision
from infinishim.core.errors import NoProviderError
from infinishim.core.operation import Operation
from infinishim.core.policy import Policy
from infinishim.core.signature import Parameter
from infinishim.core.specs import TensorSpec
from infinishim.core.views import Arguments, Runner
from infinishim.dispatch.detect import is_capturing
from infinishim.dispatch.frames import callers_frame
from infinishim.dispatch.modes import writing_anywhere


def never(args: Arguments) -> bool:
    """The guard of a plan that has none."""
    return False


@dataclass(slots=True, eq=False)
class Plan:
    """How to run every call that has one description, under one policy."""

    call: Call
    policy: Policy
    decision: Decision
    run: Runner
    hazards: tuple[tuple[int, int, int, int], ...] = ()
    """(output, other, low, high): the two arguments can overlap if `low < their distance < high`."""
    sites: dict[Any, Any] = field(default_factory=dict)
    """The router's tally for each call site that used this plan."""
    guard: Callable[[Arguments], bool] = never
    """See `dispatch.guards`."""
    guards_built: int = 0
    verified: bool = False
    """For calls that have no tally, or one that mixes layouts."""
    mismatched: bool = False
    """For calls that have no tally."""


def hazards_of(parameters: Sequence[Parameter], call: Call) -> tuple[tuple[int, int, int, int], ...]:
    extents = {spec.position: spec.extent for spec in call.tensors}
    return tuple(
        (output, other, -extents[output], extents[other])
        for output in extents
        if "exclusive" in parameters[output].marks
        for other in extents
        if other != output
    )


def is_harmful(parameter: Parameter, output: TensorSpec, other: TensorSpec, distance: int) -> bool:
    """Whether writing `output`, which starts `distance` bytes after `other`, could change what is read."""
    same_view = not distance and (output.shape, output.strides) == (other.shape, other.strides)
    return not (same_view and "in-place" in parameter.marks) and overlaps(output, other, distance)


def with_clone(args: Arguments, position: int) -> Arguments:
    return (*args[:position], args[position].clone(), *args[position + 1 :])


def staged(plan: Plan, output: TensorSpec, other: TensorSpec) -> Plan:
    """`plan` on a clone of `output`, followed by a copy into the caller's tensor."""
    warnings.warn(
        f"{plan.call.operator}: {output.name} overlaps {other.name}, so the result goes through a "
        f"temporary; pass a separate {output.name} to avoid the copy",
        RuntimeWarning,
        stacklevel=1 + callers_frame(sys._getframe())[1],
    )

    def run(args: Arguments) -> None:
        apart = with_clone(args, output.position)  # made here, on the stream that the caller named
        plan.run(apart)
        args[output.position].copy_(apart[output.position])

    return Plan(plan.call, plan.policy, plan.decision, writing_anywhere(run), sites=plan.sites)


def with_value_checks(run: Runner, call: Call, operation: Operation, decision: Decision, policy: Policy) -> Runner:
    """`run`, behind the value checks that the policy asks for, and kept out of graphs if it syncs."""
    platform = call.platform
    check = operation.prepare_check(policy.check) if policy.check or not platform.is_accelerator else None
    sync = next((cost for cost in decision.costs if cost.code == "host-sync"), None)
    if check is None and sync is None:
        return run

    def run_checked(args: Arguments) -> None:
        if platform.is_accelerator and is_capturing(platform.device_type):
            if sync is not None:
                raise NoProviderError(
                    f"{call.operator} cannot be captured in a graph: {decision.provider or decision.route} "
                    f"{sync.message}, and a replay would reuse today's values. Call it outside the graph."
                )
        elif check is not None:
            check(args)
        run(args)

    return run_checked
