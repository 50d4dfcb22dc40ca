"""When a call is run twice, how, and what is said if the results differ."""

import random
import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

from infinishim.core.errors import VerificationError, VerificationWarning
from infinishim.core.views import Arguments, Runner
from infinishim.dispatch.comparing.compact_copy import CompactCopy, duplicate
from infinishim.dispatch.comparing.verdict import Verdict, compare
from infinishim.dispatch.detect import is_capturing
from infinishim.dispatch.frames import callers_frame
from infinishim.dispatch.operator import Operator
from infinishim.dispatch.plan import Plan

_draws = random.Random()  # our own, so that verifying leaves a seeded program's draws alone


class Compared(NamedTuple):
    verdict: Verdict
    inputs: Arguments
    """A compact copy of the arguments as they were, if the policy saves reproducers."""


def is_due(plan: Plan, tried: bool) -> bool:
    """Whether to verify this call: it is the first of its kind or the draw picks it, and no graph is recording."""
    platform = plan.call.platform
    picked = not tried or _draws.random() < plan.policy.verify
    return picked and not (platform.is_accelerator and is_capturing(platform.device_type))


def run_twice(
    operator: Operator, plan: Plan, args: Arguments, independent_for: Callable[[Arguments], Runner | None]
) -> Compared | None:
    """Run the plan, and compare it with the implementation that `independent_for` finds for a copy, if any."""
    compact = CompactCopy(operator.contract(*plan.call.values), args)
    before = compact.copy_of(args)
    plan.run(args)
    expected = duplicate(before) if plan.policy.reproducers else before
    independent = independent_for(expected)
    if independent is None:
        return None
    try:
        independent(expected)
    except (IndexError, ValueError) as error:
        warnings.warn(f"{operator.name} could not be verified: {error}", VerificationWarning, stacklevel=1)
        return None
    return Compared(compare(operator.parameters, plan.call, lambda at: compact.part_of(args, at), expected), before)


def mismatch_message(plan: Plan, verdict: Verdict) -> str:
    return (
        f"{plan.call.operator} on {plan.decision.provider or 'legacy'} differs from an independent "
        f"implementation: {verdict.argument} is off by {verdict.error:.3g} of a row's largest value, "
        f"and {verdict.tolerance:.3g} is allowed."
    )


def run_against_reference(operator: Operator, plan: Plan, args: Arguments) -> None:
    """Verification for a call that no ledger counts: a mismatch is only warned of, once per plan, or raised."""

    def reference_for(copy: Arguments) -> Runner | None:
        call, operation = operator.describe(copy)
        return None if operation.prepare_trivial() else operation.prepare_reference(call.platform)

    if not is_due(plan, plan.verified):
        plan.run(args)
        return
    compared = run_twice(operator, plan, args, reference_for)
    plan.verified = True
    if compared is None or compared.verdict.agrees:
        return
    if plan.policy.on_mismatch == "raise":
        raise VerificationError(mismatch_message(plan, compared.verdict))
    if not plan.mismatched:
        plan.mismatched = True
        level = 1 + callers_frame(sys._getframe())[1]
        warnings.warn(mismatch_message(plan, compared.verdict), VerificationWarning, stacklevel=level)
