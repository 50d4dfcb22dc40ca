"""What a fixer is: a function from a legacy call's arguments to the canonical call, as source text."""

import ast
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from infinishim.core.call import Call
from infinishim.core.reasons import Reason

SLOT = re.compile(r"\0(\w+)\0")
"""Stands in a fixer's text for an argument of the legacy call, or for a local that the fixer makes."""

HELPER = "helper"
"""The slot for the name of the function that a rewrite adds to the module."""

UNKNOWN = object()


class Declined(Exception):
    """The site is left alone."""

    def __init__(self, *reasons: Reason) -> None:
        self.reasons = reasons


def decline(code: str, message: str, remedy: str = "rewrite it by hand") -> Declined:
    return Declined(Reason(code, message, remedy))


class Arg(NamedTuple):
    """Formats as its slot, or as its default if the call leaves it out."""

    name: str
    node: ast.expr | None = None
    default: str | None = None

    def __str__(self) -> str:
        return f"\0{self.name}\0" if self.default is None else self.default

    @property
    def value(self) -> object:
        """Of a literal; else `UNKNOWN`."""
        try:
            return ast.literal_eval(self.node or self.default or "_")
        except (ValueError, TypeError):
            return UNKNOWN

    @property
    def is_inert(self) -> bool:
        """Whether it may be evaluated twice, never or out of turn. An attribute may be a property, so is not."""
        return isinstance(self.node, ast.Name) or self.value is not UNKNOWN


def default(text: str) -> Arg:
    return Arg("", default=text)


@dataclass
class Canonical:
    """The call that replaces a legacy one."""

    arguments: Mapping[str, object]
    """By their canonical names."""
    positional: int = 99
    """How many of the first stand in their canonical places, and read well without a name."""
    made: dict[str, str] = field(default_factory=dict)
    """Locals to assign first."""
    trivial: tuple[str, ...] = ()
    """Those of them that hold no memory worth freeing."""
    after: tuple[str, ...] = ()
    """Statements to run last."""
    helper: str = ""
    """The source of a function that the texts call, and that the module therefore needs."""
    through_helper: bool = False
    """The call is to the helper, whose first argument is the canonical operator."""
    returns: bool = False
    """The helper returns a value that the legacy call did not."""
    result: str = "None"
    """What the legacy call returned."""
    resolved: tuple[str, ...] = ()
    """Arguments that name a constant which the fixer has read, and so need no evaluating."""
    reads_early: bool = False
    """It computes with the values in a tensor, which an argument that is evaluated later must not yet have changed."""
    uses_torch: bool = False
    """It needs torch tensors, and may allocate or launch on torch's current stream."""
    launches: bool = False
    """It takes any kind of tensor, but may launch on torch's current stream."""
    fails_alike: bool = False
    """A call that is wrong raises what the legacy call raised."""
    forgives: bool = False
    """It runs some calls that the legacy operator refused, and no ledger shows that there are none."""
    note: str = ""
    """For whoever reviews it."""

    def spells(self, word: str) -> bool:
        return any(word in str(text) for text in (*self.arguments.values(), *self.made.values(), *self.after))

    @property
    def uses_methods(self) -> bool:
        """Of the legacy call's tensors, which InfiniOps itself never asked for."""
        return self.uses_torch or self.spells("\0.")


class Fixer(NamedTuple):
    function: Callable[..., Canonical]
    mends: frozenset[str]
    """Codes of the target's objections that the rewrite itself deals with."""
    check: Callable[[Call], Iterable[Reason]] | None
    """Its own objections to a recorded call."""
    takes_any_layout: bool

    def bind(self, call: ast.Call) -> dict[str, Arg]:
        """The call's arguments in the order of their evaluation, and then those left to their defaults."""
        if any(isinstance(node, ast.Starred) for node in call.args) or any(not each.arg for each in call.keywords):
            raise decline("star-arguments", "the call unpacks * or **; needs its arguments spelled out")
        if any(isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom) for node in ast.walk(call)):
            raise decline("side-effect", "an argument assigns or yields; needs that on a line of its own")
        parameters = {name: each for name, each in self._parameters().items() if name != "seen"}
        given = [*zip(parameters, call.args, strict=False), *((str(each.arg), each.value) for each in call.keywords)]
        bound = {name: Arg(name, node) for name, node in given}
        for name, parameter in parameters.items():
            if name not in bound and parameter.default is not parameter.empty:
                bound[name] = parameter.default
        names = set(bound) - {"stream", "implementation_index"}
        if names != set(parameters) or len(dict(given)) != len(call.args) + len(call.keywords):
            raise decline("signature", f"the arguments do not fit; needs {', '.join(parameters)}", "correct the call")
        return bound

    def fix(self, args: Mapping[str, Arg], seen: Sequence[Call]) -> Canonical:
        return self.function(**args, **({"seen": seen} if "seen" in self._parameters() else {}))

    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return _signature(self.function).parameters


_signature = cache(inspect.signature)


FIXERS: dict[str, Fixer] = {}

Function = Callable[..., Canonical]


def fixer(
    qualified: str,
    mends: Iterable[str] = (),
    check: Callable[[Call], Iterable[Reason]] | None = None,
    takes_any_layout: bool = False,
) -> Callable[[Function], Function]:
    """The function's parameters are the legacy operator's, in their order. `seen` gets the recorded calls."""

    def register(function: Function) -> Function:
        FIXERS[qualified] = Fixer(function, frozenset(mends), check, takes_any_layout)
        return function

    return register
