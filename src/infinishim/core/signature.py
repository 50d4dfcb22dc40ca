"""An operator's parameters, read off the annotations of its contract.

A contract is a function that takes an operator's arguments, with a `TensorSpec` for each tensor, validates
them and returns an `Operation`. The plan's key, its guard and the torch.compile schema follow from its annotations.
A parameter with a default is an option that upstream lacks, which only `infinishim.canonical` passes.
"""

import inspect
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

from infinishim.core.call import LiveValue
from infinishim.core.specs import TensorSpec

Input = TensorSpec
Written = Annotated[TensorSpec, "written"]
"""Changed in place. Whether it may overlap other arguments is the implementation's affair."""
Output = Annotated[TensorSpec, "written", "exclusive"]
"""Changed in place, through a temporary if it overlaps another argument."""
OutputOrInput = Annotated[TensorSpec, "written", "exclusive", "in-place"]
"""As `Output`, but it may be the very same view as another argument."""
AppendedTo = Annotated[TensorSpec, "written", "appended-to"]
"""A cache that is written only if an `Appended` argument is given."""
Appended = Annotated[TensorSpec, "appended"]
AnyDevice = Annotated[TensorSpec, "any-device"]
"""An input that need not be on the device of the others."""
Ints = Annotated[tuple[int, ...], "ints"]
DType = Annotated[str, "dtype"]
"""A dtype, described by its name."""
LiveInt = Annotated[LiveValue, "live", "int"]
LiveFloat = Annotated[LiveValue, "live", "float"]

_KINDS = {TensorSpec: "tensor", int: "int", float: "float", bool: "bool", str: "str"}


class Parameter(NamedTuple):
    name: str
    kind: str
    """tensor, int, float, bool, str, ints or dtype."""
    optional: bool
    marks: frozenset[str]


def parameters_of(contract: Callable[..., Any], renamed: Mapping[str, str], extended: bool) -> tuple[Parameter, ...]:
    """The parameters of `contract`, under the names that `renamed` gives some. Those with defaults if `extended`."""
    hints = typing.get_type_hints(contract, include_extras=True)
    names = [
        name for name, each in inspect.signature(contract).parameters.items() if extended or each.default is each.empty
    ]
    return tuple(_parameter(renamed.get(name, name), hints[name]) for name in names)


def _parameter(name: str, hint: Any) -> Parameter:
    optional = typing.get_origin(hint) in (typing.Union, types.UnionType)
    if optional:
        hint = typing.get_args(hint)[0]
    base, *marks = typing.get_args(hint) if typing.get_origin(hint) is Annotated else (hint,)
    kind = next((mark for mark in marks if mark in ("int", "float", "ints", "dtype")), None)
    return Parameter(name, kind or _KINDS[base], optional, frozenset(marks))
