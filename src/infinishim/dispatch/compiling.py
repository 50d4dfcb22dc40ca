"""Show an operator to torch.compile as one opaque call, which the dispatcher serves at run time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from infinishim.core.signature import Parameter
from infinishim.core.views import Arguments

# `torch.library.custom_op` would cost ten times as much per call.
_LIBRARY = torch.library.Library("infinishim", "FRAGMENT")

_TYPES = {
    "tensor": "Tensor",
    "int": "SymInt",
    "float": "float",
    "bool": "bool",
    "str": "str",
    "ints": "SymInt[]",
    "dtype": "ScalarType",
}

# A CUDA graph would replay the numbers of its capture. Releases without the tag capture nothing with a CPU tensor.
_NEVER_CAPTURED = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()


def _do_nothing(*args: Any) -> None:
    """The fake kernel of every operator: results go into the arguments, so there is no shape to infer."""


# Of two written arguments in one buffer, such as K and V halves of a pool, Inductor clones the second, and
# with dynamic shapes from the wrong offset. A write of its own just before makes it count as a separate buffer.
_LIBRARY.define("touch(Tensor(a!) tensor) -> ()")
_LIBRARY.impl("touch", _do_nothing, "CompositeExplicitAutograd")
_LIBRARY.impl("touch", _do_nothing, "Meta")


def _written(parameters: Sequence[Parameter], appends: bool) -> list[int]:
    return [
        position
        for position, parameter in enumerate(parameters)
        if "written" in parameter.marks and (appends or "appended-to" not in parameter.marks)
    ]


def _define(
    name: str, parameters: Sequence[Parameter], kernel: Callable[..., None], written: list[int], tags: Any = ()
) -> Any:
    declarations = []
    for position, parameter in enumerate(parameters):
        alias = f"(a{position}!)" if position in written else ""
        # Positional names: the compiler's passes give a meaning of their own to some, such as "out".
        declarations.append(f"{_TYPES[parameter.kind]}{alias}{'?' if parameter.optional else ''} arg{position}")
    _LIBRARY.define(f"{name}({', '.join(declarations)}, str site) -> ()", tags=tags)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, _do_nothing, "Meta")
    return getattr(torch.ops.infinishim, name).default


def _is_constant(number: Any) -> bool:
    """Whether the compiler holds `number` as a constant. Torch 2.7 cannot tell."""
    from torch.fx.experimental import symbolic_shapes

    can_tell = hasattr(symbolic_shapes, "has_static_value") and isinstance(number, (int, float))
    return can_tell and symbolic_shapes.has_static_value(number)


class CompiledOperator:
    """Registers `run(args, site)` as a torch operator that takes the arguments and then the call site."""

    def __init__(self, name: str, parameters: Sequence[Parameter], run: Callable[[Arguments, str], None]) -> None:
        def kernel(*args: Any) -> None:
            run(args[:-1], args[-1])

        def kernel_on_boxes(*args: Any) -> None:
            kernel(*[arg.item() if at in self._live_floats else arg for at, arg in enumerate(args)])

        name = name.replace(".", "_")
        self._written = _written(parameters, appends=False)
        self._op = _define(name, parameters, kernel, self._written)
        # A cache declared as written may be cloned by the compiler, so only a call that appends says so.
        self._appended = [at for at, parameter in enumerate(parameters) if "appended" in parameter.marks]
        if self._appended:
            self._written_appending = _written(parameters, appends=True)
            self._op_appending = _define(f"{name}_appending", parameters, kernel, self._written_appending)
        # A float argument is compiled in, so one that changes from call to call travels in a CPU tensor.
        self._live_floats = [at for at, parameter in enumerate(parameters) if {"live", "float"} <= parameter.marks]
        if self._live_floats:
            boxed = [p._replace(kind="tensor") if at in self._live_floats else p for at, p in enumerate(parameters)]
            self._op_boxed = _define(f"{name}_boxed", boxed, kernel_on_boxes, self._written, _NEVER_CAPTURED)

    def trace(self, args: Arguments, site: str) -> None:
        """Put a call into the graph that is being compiled."""
        from infinishim.dispatch import aliased_inputs, inductor_offsets  # noqa: F401

        if torch.compiler.is_dynamo_compiling():
            aliased_inputs.watch_inputs()
        appends = self._appended and args[self._appended[0]] is not None
        op, written = (self._op_appending, self._written_appending) if appends else (self._op, self._written)
        plain = [arg.detach() if isinstance(arg, torch.Tensor) and arg.requires_grad else arg for arg in args]
        if not all(_is_constant(args[at]) for at in self._live_floats):
            op = self._op_boxed
            for at in self._live_floats:
                plain[at] = torch.ones((), dtype=torch.float64, device="cpu") * args[at]
        for position in written[1:]:
            if plain[position] is not None:
                torch.ops.infinishim.touch(plain[position])
        op(*plain, site)
