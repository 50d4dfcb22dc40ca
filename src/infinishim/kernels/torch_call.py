"""The operation behind every operator that is a few lines of torch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from infinishim.core.call import LiveValue
from infinishim.core.operation import Operation, do_nothing
from infinishim.core.options import always
from infinishim.core.platform import Platform
from infinishim.core.reasons import Reason
from infinishim.core.specs import TensorSpec
from infinishim.core.views import Arguments, Runner
from infinishim.dispatch.modes import without_autocast

FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
INTEGER_DTYPES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")


@dataclass
class TorchCall(Operation):
    """`function(*operands, out)`, with the caller's argument in place of each spec and live value."""

    function: Callable[..., object]
    operands: tuple[Any, ...]
    out: TensorSpec
    direct: bool = always(False)
    """Whether the function writes straight into `out`, with no temporary."""

    def prepare_torch(self, platform: Platform) -> Runner:
        function, operands = self.function, [*self.operands, self.out]
        arguments = [(at, v.position) for at, v in enumerate(operands) if isinstance(v, TensorSpec | LiveValue)]

        def run(args: Arguments) -> None:
            values = operands.copy()
            for at, position in arguments:
                values[at] = args[position]
            function(*values)

        return run if self.direct else without_autocast(run, platform)

    def prepare_trivial(self) -> Runner | None:
        return None if self.out.numel else do_nothing

    def torch_costs(self, platform: Platform) -> Iterator[Reason]:
        if not self.direct:
            yield Reason("copy", f"computes {self.out.name} through temporaries")


def widened(tensor: Tensor) -> Tensor:
    """A half-precision tensor as float32; any other as it is."""
    return tensor.float() if tensor.element_size() < 4 else tensor
