"""Bring a caller's arguments to plain types, and describe them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from infinishim.core.call import Call, LiveValue
from infinishim.core.errors import InvalidCallError
from infinishim.core.signature import Parameter
from infinishim.core.specs import ALIGNMENT, TensorSpec
from infinishim.core.views import Arguments
from infinishim.dispatch.detect import platform_of
from infinishim.dispatch.foreign import as_torch, looks_like_tensor, torch_dtype


class _Required:
    def __repr__(self) -> str:
        return "<required>"


REQUIRED: Any = _Required()
"""The default of a required parameter that follows an optional one, as upstream's signatures have them."""


def _tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        if value.layout is not torch.strided or value.is_nested:
            raise TypeError
        return value.detach() if value.requires_grad else value
    if not looks_like_tensor(value):
        raise TypeError
    return as_torch(value)


def _float(value: Any) -> float:
    if isinstance(value, str | bytes):
        raise TypeError
    return float(value)


def _bool(value: Any) -> bool:
    if value not in (True, False):
        raise TypeError
    return bool(value)


def _str(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _dtype(value: Any) -> torch.dtype:
    dtype = torch_dtype(value)
    if dtype is None:
        raise TypeError
    return dtype


_CONVERTERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "tensor": (_tensor, "a strided tensor"),
    "int": (operator.index, "an integer"),
    "float": (_float, "a number"),
    "bool": (_bool, "true or false"),
    "str": (_str, "a string"),
    "ints": (lambda values: tuple(map(operator.index, values)), "a list of integers"),
    "dtype": (_dtype, "a dtype"),
}


def normalise(parameters: Sequence[Parameter], args: Arguments) -> tuple[Any, ...]:
    """The same arguments as torch tensors outside autograd and as Python scalars. No tensor is copied."""
    plain = []
    for parameter, value in zip(parameters, args, strict=True):
        if value is not None or not parameter.optional:
            convert, needed = _CONVERTERS[parameter.kind]
            try:
                value = convert(value)
            except (TypeError, ValueError, RuntimeError, OverflowError):
                raise InvalidCallError(f"{parameter.name} is {_sketch(value)}; needs {needed}") from None
        plain.append(value)
    return tuple(plain)


def _sketch(value: Any) -> str:
    if value is REQUIRED:
        return "missing"
    if value is None or isinstance(value, str | int | float):
        return repr(value)
    kind = f"of type {type(value).__name__}"
    return f"{kind} and dtype {value.dtype}" if looks_like_tensor(value) else kind


def refuse_gradients(parameters: Sequence[Parameter], args: Arguments) -> None:
    if torch.is_grad_enabled():
        for parameter, value in zip(parameters, args, strict=True):
            if isinstance(value, torch.Tensor) and value.requires_grad:
                raise InvalidCallError(
                    f"{parameter.name} requires grad; this operator is forward only and needs "
                    "torch.no_grad(), torch.inference_mode() or a detached tensor"
                )


def describe_call(name: str, parameters: Sequence[Parameter], args: Arguments) -> Call:
    """Describe normalised arguments, which must share a device."""
    values = []
    first: TensorSpec | None = None
    for position, (parameter, value) in enumerate(zip(parameters, args, strict=True)):
        if "live" in parameter.marks:
            value = LiveValue(parameter.name, position)
        elif isinstance(value, torch.dtype):
            value = str(value).removeprefix("torch.")
        elif isinstance(value, torch.Tensor):
            value = describe(parameter.name, position, value)
            first = first or value
            if value.device != first.device and "any-device" not in parameter.marks:
                raise InvalidCallError(f"{value.name} is on {value.device}; needs {first.name}'s {first.device}")
        values.append(value)
    platform = platform_of(first.device if first else "cpu")
    return Call(name, tuple(parameter.name for parameter in parameters), tuple(values), platform)


def empty_output(q: Any, v: Any) -> Any:
    """A contiguous attention output: q's shape with v's head size. None if the contract must reject either."""
    if isinstance(q, torch.Tensor) and isinstance(v, torch.Tensor):
        return q.new_empty(q.shape[:-1] + v.shape[-1:])
    return None


def describe(name: str, position: int, tensor: Tensor) -> TensorSpec:
    """The spec of `tensor`, which is argument `position` of a call."""
    return TensorSpec(
        name,
        position,
        tuple(tensor.shape),
        tensor.stride(),
        str(tensor.dtype)[len("torch.") :],
        tensor.element_size(),
        str(tensor.device),
        tensor.data_ptr() % ALIGNMENT,
    )
