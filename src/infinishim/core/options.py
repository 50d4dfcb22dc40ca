"""Which fields of an operation are options, and which of those a call uses.

Every field that has a default is an option unless it is declared with `always`. A provider names the options that
it takes and any other is refused for it, so a new field cannot be dropped in silence.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import Any

from infinishim.core.reasons import Reason
from infinishim.core.specs import TensorSpec


def always(default: Any) -> Any:
    """A field that is no option: every implementation reads it, or it is a hint that any may ignore."""
    return dataclasses.field(default=default, metadata={"always": True})


def option(default: Any, label: str, code: str = "feature") -> Any:
    """An option whose refusal has these words and this code. By default they are its argument's name and "feature"."""
    return dataclasses.field(default=default, metadata={"label": label, "code": code})


def unsupported(feature: str, code: str = "feature") -> Reason:
    """The objection to an option that a provider has no argument for."""
    return Reason(code, f"the call uses {feature}; needs a call without", "choose a provider that has it")


@functools.cache
def _options(kind: type) -> tuple[tuple[dataclasses.Field[Any], Any], ...]:
    """Each option of a class of operation, with the value that leaves it unused."""
    found = []
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        unused = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if unused is not dataclasses.MISSING and not field.metadata.get("always"):
            found.append((field, unused))
    return tuple(found)


def options_refused(operation: object, taken: Collection[str]) -> Iterator[Reason]:
    """An objection to each option that `operation` uses and that is not among `taken`."""
    kind: type = type(operation)
    for field, unused in _options(kind):
        if field.name not in taken and (value := getattr(operation, field.name)) != unused:
            label = field.metadata.get("label") or (value.name if isinstance(value, TensorSpec) else field.name)
            yield unsupported(label, field.metadata.get("code", "feature"))
