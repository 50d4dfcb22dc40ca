"""Run an operation on the legacy implementation: Triton on a GPU, torch elsewhere."""

from infinishim.core.call import Call
from infinishim.core.decision import Decision, Refusals
from infinishim.core.operation import Operation, TritonOperation
from infinishim.core.platform import Platform
from infinishim.core.policy import Policy
from infinishim.dispatch.dispatcher import Choice, Dispatcher
from infinishim.dispatch.modes import writing_anywhere
from infinishim.dispatch.operator import Contract, Operator


def legacy_choice(operation: Operation, platform: Platform, refusals: Refusals) -> Choice:
    """The legacy route for a call that met `refusals` on its way here."""
    if isinstance(operation, TritonOperation) and platform.prefers_triton:
        notes = tuple(operation.triton_notes(platform))
        return Choice(Decision("legacy", None, refusals, notes=notes), lambda: operation.prepare_triton(platform))
    costs = tuple(operation.torch_costs(platform))
    return Choice(
        Decision("legacy", None, refusals, costs), lambda: writing_anywhere(operation.prepare_torch(platform))
    )


def _choose(call: Call, operation: Operation, policy: Policy, struck: Refusals) -> Choice:
    return legacy_choice(operation, call.platform, {})


def legacy_dispatcher(contract: Contract) -> Dispatcher:
    """For an operator of `infinishim.legacy`, which never routes. It is named after its contract."""
    return Dispatcher(Operator(f"legacy.{contract.__name__}_infinilm", contract), _choose)
