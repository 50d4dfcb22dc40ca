"""Run an operation on the legacy implementation: Triton on a GPU, torch elsewhere."""

from ..core.call import Call
from ..core.decision import Decision, Refusals
from ..core.dispatch import Choice, Contract, Dispatcher
from ..core.inference import writing_anywhere
from ..core.operation import Operation, TritonOperation
from ..core.platform import Platform
from ..core.policy import Policy


def legacy_choice(operation: Operation, platform: Platform, refusals: Refusals) -> Choice:
    """The legacy route for a call that met `refusals` on its way here."""
    if isinstance(operation, TritonOperation) and platform.prefers_triton:
        return Choice(Decision("legacy", None, refusals), lambda: operation.prepare_triton(platform))
    costs = tuple(operation.torch_costs(platform))
    return Choice(
        Decision("legacy", None, refusals, costs), lambda: writing_anywhere(operation.prepare_torch(platform))
    )


class LegacyOperator(Dispatcher):
    """An operator of `infinishim.legacy`, which never routes. It is named after its contract."""

    def __init__(self, contract: Contract) -> None:
        super().__init__(f"legacy.{contract.__name__}_infinilm", contract)

    def choose(self, call: Call, operation: Operation, policy: Policy, struck: Refusals) -> Choice:
        return legacy_choice(operation, call.platform, {})
