"""A call's description: hashable, serialisable, and free of tensor values. Needs no torch."""

from typing import Any, NamedTuple

from infinishim.core.platform import Platform
from infinishim.core.specs import TensorSpec


class LiveValue(NamedTuple):
    """Stands for a scalar that changes from call to call, such as a seed: read it as `args[position]`."""

    name: str
    position: int


class Call(NamedTuple):
    operator: str
    """The qualified name, such as "infini.ops.paged_attention_infinilm"."""
    names: tuple[str, ...]
    values: tuple[Any, ...]
    """One per name: a `TensorSpec`, a `LiveValue`, None, a scalar, or a tuple of ints."""
    platform: Platform

    @property
    def tensors(self) -> list[TensorSpec]:
        return [value for value in self.values if isinstance(value, TensorSpec)]

    @property
    def device(self) -> str:
        return next((value.device for value in self.values if isinstance(value, TensorSpec)), "cpu")

    def layout(self) -> list[str]:
        """One aligned line per tensor."""
        width = max((len(spec.name) for spec in self.tensors), default=0)
        return [f"{spec.name:<{width}}  {spec}" for spec in self.tensors]

    def to_json(self) -> dict[str, Any]:
        return {
            "operator": self.operator,
            "arguments": {name: _encode(value) for name, value in zip(self.names, self.values, strict=True)},
            "platform": self.platform._asdict(),
        }

    @classmethod
    def from_json(cls, data: Any) -> "Call":
        """The inverse of `to_json`. Raises `ValueError` for anything that it would not have written."""
        try:
            arguments, platform = data["arguments"], data["platform"]
            major, minor = platform["capability"]
            return cls(
                _typed(data["operator"], str),
                tuple(arguments),
                tuple(_decode(name, at, value) for at, (name, value) in enumerate(arguments.items())),
                Platform(
                    _typed(platform["vendor"], str),
                    _typed(platform["device_type"], str),
                    (_typed(major, int), _typed(minor, int)),
                    _typed(platform["multiprocessors"], int),
                    _typed(platform["shared_memory"], int),
                    _typed(platform["triton"], bool),
                ),
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"not a call description ({error!r})") from error


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"{value!r} is not {kind.__name__}")
    return value


def _ints(values: Any) -> tuple[int, ...]:
    return tuple(_typed(value, int) for value in _typed(values, list))


def _encode(value: Any) -> Any:
    if isinstance(value, TensorSpec):
        return {
            "shape": list(value.shape),
            "strides": list(value.strides),
            "dtype": value.dtype,
            "itemsize": value.itemsize,
            "device": value.device,
            "misalignment": value.misalignment,
        }
    if isinstance(value, LiveValue):
        return {"live": True}
    return list(value) if isinstance(value, tuple) else value


def _decode(name: str, position: int, value: Any) -> Any:
    if isinstance(value, list):
        return _ints(value)
    if not isinstance(value, dict):
        return value
    if value.get("live"):
        return LiveValue(name, position)
    shape, strides = _ints(value["shape"]), _ints(value["strides"])
    if len(shape) != len(strides) or min(shape + strides, default=0) < 0:
        raise TypeError(f"{name} has shape {shape} and strides {strides}")
    return TensorSpec(
        name, position, shape, strides, _typed(value["dtype"], str), _typed(value["itemsize"], int),
        _typed(value["device"], str), _typed(value["misalignment"], int),
    )  # fmt: skip
