"""The hot path's only reading of a call: one flat tuple of its metadata."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from infinishim.core import policy
from infinishim.core.signature import Parameter
from infinishim.core.specs import ALIGNMENT
from infinishim.core.views import Arguments

KeyFunction = Callable[[Arguments], tuple[Hashable, tuple[int, ...]]]


def key_function(parameters: Sequence[Parameter]) -> KeyFunction:
    """A function from arguments to the key of their plan, and to each tensor's address by position.

    The key is None for arguments that must be normalised first: anything but a torch tensor where one belongs,
    or a tensor that autograd is watching. The function is generated, as `dataclasses` generates `__init__`,
    because a loop over the parameters would take longer than the reading itself.
    """
    unusual, watched, addresses, fields = [], [], [], ["current_policy()"]
    for position, parameter in enumerate(parameters):
        value = f"a{position}"
        given = f"{value} is not None and " if parameter.optional else ""
        address, field = "0", value
        if parameter.kind == "tensor":
            unusual.append(f"{given}not isinstance({value}, Tensor)")
            watched.append(f"{given}{value}.requires_grad")
            address = f"{given}{value}.data_ptr()"
            field = f"{value}.shape, {value}.stride(), {value}.dtype, {value}.device, p{position} % {ALIGNMENT}"
        elif "live" in parameter.marks:
            field = f"type({value})"
        elif parameter.kind == "ints":
            field = f"tuple({value})"
        addresses.append(f"(p{position} := {address})")
        fields.append(f"{given}({field})" if given and field != value else field)
    source = f"""
def key(args):
    {", ".join(f"a{position}" for position in range(len(parameters)))}, = args
    if {" or ".join(unusual)} or is_grad_enabled() and ({" or ".join(watched)}):
        return None, ()
    addresses = {", ".join(addresses)},
    return ({", ".join(fields)}), addresses
"""
    scope: dict[str, Any] = {
        "Tensor": torch.Tensor,
        "is_grad_enabled": torch.is_grad_enabled,
        "current_policy": policy.current,
    }
    exec(source, scope)
    return scope["key"]
