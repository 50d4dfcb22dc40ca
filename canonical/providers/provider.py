"""What a provider declares."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from infinishim.core.errors import ProviderRefusedError
from infinishim.core.operation import Operation
from infinishim.core.options import options_refused
from infinishim.core.platform import Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import Runner

Rule = Callable[[Any, Platform], Iterable[Reason]]
"""Yields every objection to an operation on a platform. A pure function of its two arguments."""

FIRST_OPTIONS = frozenset({
    "window_left", "window_right", "softcap", "alibi", "lse", "batch_idx", "leftpad", "k_new", "cos",
    "key", "offset", "inverse",
})  # fmt: skip
"""The options of attention and of rotary in release 0.1. Never add to it: its plugins know no other."""


@dataclass(frozen=True)
class Implementation:
    """How a provider serves one kind of operation.

    Attributes:
        prepare: Called once per call description that the rules accept. Its result runs each such call,
            and may raise `ProviderRefusedError` before it has written anything.
        rules: A call is accepted if none of them objects. `finite_cache=True` waives "nan-leak".
        costs: Yield the copies ("copy") and host syncs ("host-sync") that an accepted call makes. Unlike the rules,
            they and the notes are asked after `load`, unless the question is about a target that may be absent.
        options: The fields with a default that `prepare` honours, such as "softcap". A call that uses another is
            refused. Left out, it is those of release 0.1, which the rules must then see to.
        notes: Yield why an accepted call gets a slower kernel than the provider's best. They change no order.
    """

    prepare: Callable[[Any, Platform], Runner]
    rules: Sequence[Rule] = ()
    costs: Sequence[Rule] = ()
    options: Collection[str] = FIRST_OPTIONS
    notes: Sequence[Rule] = ()

    def objections(self, operation: Operation, platform: Platform) -> tuple[Reason, ...]:
        return (*apply_rules(self.rules, operation, platform), *options_refused(operation, self.options))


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


def refusing_if_compiled_out(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with its complaint about a missing feature, made before any launch, turned into a refusal."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            if any(words in str(error) for words in ("build does not support", "only supports head dimension at most")):
                raise ProviderRefusedError(str(error).splitlines()[0]) from error
            raise

    return call
