"""Show an operator to torch.compile as one opaque call, which the dispatcher serves at run time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .signature import Parameter
from .views import Arguments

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


def _define(name: str, parameters: Sequence[Parameter], kernel: Callable[..., None], appends: bool) -> Any:
    def fake_kernel(*args: Any) -> None:
        """Results go into the arguments, so there is no shape to infer."""

    declarations = []
    for position, parameter in enumerate(parameters):
        written = "written" in parameter.marks and (appends or "appended-to" not in parameter.marks)
        alias = f"(a{position}!)" if written else ""
        # Positional names: the compiler's passes give a meaning of their own to some, such as "out".
        declarations.append(f"{_TYPES[parameter.kind]}{alias}{'?' if parameter.optional else ''} arg{position}")
    _LIBRARY.define(f"{name}({', '.join(declarations)}, str site) -> ()")
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, fake_kernel, "Meta")
    return getattr(torch.ops.infinishim, name).default


class CompiledOperator:
    """Registers `run(args, site)` as a torch operator that takes the arguments and then the call site."""

    def __init__(self, name: str, parameters: Sequence[Parameter], run: Callable[[Arguments, str], None]) -> None:
        def kernel(*args: Any) -> None:
            run(args[:-1], args[-1])

        name = name.replace(".", "_")
        self._op = _define(name, parameters, kernel, appends=False)
        # A cache declared as written may be cloned by the compiler, so only a call that appends says so.
        self._appended = [at for at, parameter in enumerate(parameters) if "appended" in parameter.marks]
        if self._appended:
            self._appending_op = _define(f"{name}_appending", parameters, kernel, appends=True)

    def trace(self, args: Arguments, site: str) -> None:
        """Put a call into the graph that is being compiled."""
        appends = self._appended and args[self._appended[0]] is not None
        plain = [arg.detach() if isinstance(arg, torch.Tensor) and arg.requires_grad else arg for arg in args]
        (self._appending_op if appends else self._op)(*plain, site)
