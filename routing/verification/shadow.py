"""Shadow verification: run a share of calls a second time, on an independent path, and compare."""

import functools
import warnings

from infinishim.canonical.ranking import LAST_RESORT
from infinishim.core.decision import Decision
from infinishim.core.errors import VerificationError, VerificationWarning
from infinishim.core.operation import TritonOperation
from infinishim.core.views import Arguments, Runner
from infinishim.dispatch.comparing.second_run import is_due, mismatch_message, run_twice
from infinishim.dispatch.comparing.verdict import Verdict
from infinishim.dispatch.operator import Operator
from infinishim.dispatch.plan import Plan
from infinishim.routing.choice import Upstream
from infinishim.routing.ledger.counting import LEDGER, Tally
from infinishim.routing.verification import reproducers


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
    if not is_due(plan, tally.tried and (plan.verified or not tally.record.mixed)):
        plan.run(args)
        return
    compared = run_twice(operator, plan, args, functools.partial(independent_path, operator, upstream, plan.decision))
    tally.tried = plan.verified = True
    if compared is None:
        return
    verdict, before = compared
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
    message = mismatch_message(plan, verdict)
    if plan.policy.reproducers and inputs is not None:
        try:
            path = reproducers.save(plan.policy.reproducers, plan, inputs)
            message += f" Run `infinishim replay {path}` to see it again."
        except (OSError, RuntimeError) as error:
            message += f" No reproducer could be saved ({error})."
    if plan.policy.on_mismatch == "raise":
        raise VerificationError(f"{tally.record.path}:{tally.record.line}: {message}")
    warnings.warn_explicit(message, VerificationWarning, tally.record.path, tally.record.line)
