"""Turn the specs of a prepared call back into the caller's memory."""

from collections.abc import Callable, Sequence
from typing import Any

from infinishim.core.specs import TensorSpec

Arguments = Sequence[Any]
"""A call's arguments in signature order, as the caller passed them."""

Runner = Callable[[Arguments], object]
"""Runs a prepared call on any arguments that have the metadata it was prepared for."""


def viewer(*specs: TensorSpec | None) -> Callable[[Arguments], list[Any]]:
    """A function that takes a call's arguments and returns one tensor, or None, per spec.

    Each tensor is the caller's own or a view of it, so nothing is copied and writes reach the caller.
    """

    def view(args: Arguments) -> list[Any]:
        return [
            None
            if spec is None
            else args[spec.position].as_strided(spec.shape, spec.strides)
            if spec.is_view
            else args[spec.position]
            for spec in specs
        ]

    return view
