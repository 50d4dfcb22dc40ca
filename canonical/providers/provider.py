"""What a provider declares."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...core.operation import Operation
from ...core.platform import Platform
from ...core.reasons import Reason
from ...core.views import Runner

Rule = Callable[[Any, Platform], Iterable[Reason]]
"""Yields every objection to an operation on a platform. A pure function of its two arguments."""


@dataclass(frozen=True)
class Implementation:
    """How a provider serves one kind of operation.

    Attributes:
        prepare: Called once per call description that the rules accept. Its result runs each such call,
            and may raise `ProviderRefusedError` before it has written anything.
        rules: A call is accepted if none of them objects. `finite_cache=True` waives "nan-leak".
        costs: Yield the copies ("copy") and host syncs ("host-sync") that an accepted call makes.
    """

    prepare: Callable[[Any, Platform], Runner]
    rules: Sequence[Rule] = ()
    costs: Sequence[Rule] = ()


@dataclass(frozen=True)
class Provider:
    """A canonical implementation of some operations. Its module must import without its package.

    Attributes:
        name: What `providers=` and `--target` call it.
        summary: One line for `infinishim info`.
        implementations: By class of operation; a base class stands for its subclasses.
        platform: A device that it runs on. `target=` answers as if this one were present.
        load: Imports its package on first need and returns the version. Any exception makes it unavailable.
        verified: The hardware on which it has run, or "" if it never has.
    """

    name: str
    summary: str
    implementations: Mapping[type[Operation], Implementation]
    platform: Platform
    load: Callable[[], str] = str
    verified: str = ""

    def implementation_of(self, operation: Operation) -> Implementation | None:
        for kind in type(operation).__mro__:
            if kind in self.implementations:
                return self.implementations[kind]
        return None


def apply_rules(rules: Sequence[Rule], operation: Operation, platform: Platform) -> tuple[Reason, ...]:
    return tuple([reason for rule in rules for reason in rule(operation, platform)])
