"""Shadow verification: run a share of calls a second time, on an independent path, and compare."""

import random
import warnings

from infinishim.canonical.ranking import LAST_RESORT
from infinishim.core.decision import Decision
from infinishim.core.errors import VerificationError, VerificationWarning
from infinishim.core.operation import TritonOperation
from infinishim.core.views import Arguments, Runner
from infinishim.dispatch.detect import is_capturing
from infinishim.dispatch.operator import Operator
from infinishim.dispatch.plan import Plan
from infinishim.routing.choice import Upstream
from infinishim.routing.ledger.counting import LEDGER, Tally
from infinishim.routing.verification import reproducers
from infinishim.routing.verification.compact_copy import CompactCopy, duplicate
from infinishim.routing.verification.comparison import Verdict, compare

_draws = random.Random()  # our own, so that verifying leaves a seeded program's draws alone


def independent_path(
    operator: Operator, upstream: Upstream | None, decision: Decision, args: Arguments
) -> Runner | None:
    """An implementation for these arguments other than the one that `decision` names, if there is one."""
    call, operation = operator.describe(args)
    if not operation.comparable or operation.prepare_trivial():
        return None
    if upstream is not None and not decision.upstream and upstream.accepts(call):
        return upstream.run
    if reference := operation.prepare_reference(call.platform):
        return reference
    on_triton = isinstance(operation, TritonOperation) and call.platform.prefers_triton
    on_torch = decision.provider == LAST_RESORT if decision.provider else not (decision.upstream or on_triton)
    return None if on_torch else operation.prepare_torch(call.platform)


def run_shadowed(operator: Operator, upstream: Upstream | None, plan: Plan, args: Arguments, tally: Tally) -> None:
    """Run the plan, and verify it if this is the first call of its site and layout or the draw picks it."""
    platform = plan.call.platform
    due = not tally.tried or _draws.random() < plan.policy.verify
    if not due or (platform.is_accelerator and is_capturing(platform.device_type)):
        plan.run(args)
        return
    compact = CompactCopy(operator.contract(*plan.call.values), args)
    before = compact.copy_of(args)
    plan.run(args)
    tally.tried = True
    expected = duplicate(before) if plan.policy.reproducers else before
    independent = independent_path(operator, upstream, plan.decision, expected)
    if independent is None:
        return
    try:
        independent(expected)
    except (IndexError, ValueError) as error:
        warnings.warn(f"{operator.name} could not be verified: {error}", VerificationWarning, stacklevel=1)
        return
    verdict = compare(operator.parameters, plan.call, lambda at: compact.part_of(args, at), expected)
    with LEDGER.lock:
        figures = tally.record.figures
        figures.verified += 1
        figures.mismatches += not verdict.agrees
        first_mismatch = not verdict.agrees and figures.mismatches == 1
        figures.worst_error = max(figures.worst_error, verdict.error)
    if first_mismatch or figures.verified == 1:
        LEDGER.checkpoint(tally)
    if first_mismatch or (not verdict.agrees and plan.policy.on_mismatch == "raise"):
        _report(plan, tally, verdict, before if first_mismatch else None)


def _report(plan: Plan, tally: Tally, verdict: Verdict, inputs: Arguments | None) -> None:
    message = (
        f"{plan.call.operator} on {plan.decision.provider or 'legacy'} differs from an independent "
        f"implementation: {verdict.argument} is off by {verdict.error:.3g} of a row's largest value, "
        f"and {verdict.tolerance:.3g} is allowed."
    )
    if plan.policy.reproducers and inputs is not None:
        try:
            path = reproducers.save(plan.policy.reproducers, plan, inputs)
            message += f" Run `infinishim replay {path}` to see it again."
        except (OSError, RuntimeError) as error:
            message += f" No reproducer could be saved ({error})."
    if plan.policy.on_mismatch == "raise":
        raise VerificationError(f"{tally.record.path}:{tally.record.line}: {message}")
    warnings.warn_explicit(message, VerificationWarning, tally.record.path, tally.record.line)
