"""The work that a call asks for, whichever API spelled it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

from infinishim.core.platform import Platform
from infinishim.core.policy import Policy
from infinishim.core.reasons import Reason
from infinishim.core.specs import TensorSpec
from infinishim.core.views import Arguments, Runner


class Pool(NamedTuple):
    """Large tensors of which a call touches only the slices, along axis 0, that index tensors name."""

    tensors: tuple[TensorSpec, ...]
    indices: tuple[TensorSpec, ...]
    per_slice: int = 1
    """An index `i` names slice `i // per_slice`: the page size, for token slots."""
    followed: Callable[[Arguments], Any] | None = None
    """Gives a mask of the entries of `indices[0]` that the call follows, if it does not follow them all."""
    leading: int = 0
    """The call also touches this many slices from the start, which no index names."""
    reach: Callable[[Arguments], int] | None = None
    """Gives how far along axis 1 the call goes, if it stops short in every slice."""


class Window(NamedTuple):
    """Large tensors (batch, heads, capacity, size) of which a call touches `length` tokens per sequence."""

    tensors: tuple[TensorSpec, ...]
    starts: TensorSpec
    length: int


class Operation(ABC):
    """A validated call in the kernels' own terms. Subclasses are dataclasses of specs and scalars.

    Preparing happens once per call description; the runner then serves every call that matches it.
    """

    comparable: ClassVar[bool] = True
    """Whether two correct implementations must agree. Samplers need not."""

    @abstractmethod
    def prepare_torch(self, platform: Platform) -> Runner:
        """The implementation in plain torch, for any device."""

    def under(self, policy: Policy) -> "Operation":
        """The operation with those of the policy's settings that change what is asked of an implementation."""
        return self

    def prepare_trivial(self) -> Runner | None:
        """The whole implementation, on every route, if empty tensors leave next to nothing to do."""
        return None

    def torch_costs(self, platform: Platform) -> Iterable[Reason]:
        """The copies ("copy") and host syncs ("host-sync") that the torch implementation makes."""
        return ()

    def prepare_check(self, thorough: bool) -> Runner | None:
        """A function that reads index values and raises `InvalidCallError` for one out of range.

        With `thorough`, it also raises for values that are in range but race, such as duplicate slots.
        """
        return None

    def prepare_reference(self, platform: Platform) -> Runner | None:
        """A slow, obvious implementation that shares no code with the others, to verify them against."""
        return None

    def pools(self) -> Iterable[Pool | Window]:
        """The arguments that verification must not clone whole."""
        return ()


class TritonOperation(Operation):
    """An operation that also has Triton kernels."""

    @abstractmethod
    def prepare_triton(self, platform: Platform) -> Runner:
        """The Triton implementation: no host sync, no copy, and safe to capture in a graph."""

    def triton_notes(self, platform: Platform) -> Iterable[Reason]:
        """Why the call gets a slower kernel than the best that this platform has, if it does."""
        return ()


def do_nothing(args: Arguments) -> None:
    """The runner of a call that has no element to write."""
