"""An operator as its contract states it, apart from where its calls go."""

from collections.abc import Callable, Mapping

from infinishim.core.call import Call
from infinishim.core.operation import Operation
from infinishim.core.signature import parameters_of
from infinishim.core.views import Arguments
from infinishim.dispatch.arguments import describe_call

Contract = Callable[..., Operation]


class Operator:
    """A name, a contract, and the parameters that are read off it.

    Args:
        name: Qualified and unique.
        contract: See `core.signature`.
        renamed: This operator's names for parameters that the contract calls otherwise.
        forward_only: Raise for an input that needs gradients, instead of detaching it as upstream does.
        extended: Also take the contract's parameters that have defaults: the options that upstream lacks.
    """

    def __init__(
        self,
        name: str,
        contract: Contract,
        *,
        renamed: Mapping[str, str] | None = None,
        forward_only: bool = False,
        extended: bool = False,
    ) -> None:
        self.name = name
        self.contract = contract
        self.parameters = parameters_of(contract, renamed or {}, extended)
        self.forward_only = forward_only

    def describe(self, args: Arguments) -> tuple[Call, Operation]:
        """Describe and validate normalised arguments."""
        call = describe_call(self.name, self.parameters, args)
        return call, self.contract(*call.values)
