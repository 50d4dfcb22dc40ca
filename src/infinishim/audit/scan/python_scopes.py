"""The bindings of a Python scope, and which of them may be in force at a place in it."""

import ast
import bisect
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

Position = tuple[int, int]
Stretch = tuple[Position, Position]


class Binding(NamedTuple):
    after: Position
    block: Stretch | None
    """The stretch of source in which it is sure to have happened; None if there is none."""
    value: ast.expr | str | None
    """An expression, a dotted name, or None if unknown."""
    node: ast.AST


class Timeline:
    """Bindings of one name, in order."""

    def __init__(self, bindings: Iterable[Binding]) -> None:
        self.bindings = list(bindings)
        self._outer: list[int] = []
        """For each, the last one before it in a block around its own, or -1."""
        for index, binding in enumerate(self.bindings):
            outer = self._last_around(index - 1, binding.block) if binding.block else -1
            is_sibling = outer >= 0 and self.bindings[outer].block == binding.block
            self._outer.append(self._outer[outer] if is_sibling else outer)

    def _last_around(self, index: int, stretch: Stretch) -> int:
        while index >= 0:
            if (block := self.bindings[index].block) and block[0] <= stretch[0] and stretch[1] <= block[1]:
                break
            index = self._outer[index]
        return index

    def in_force(self, position: Position) -> "Span":
        """The last binding that is sure to have happened by then, and those that may have happened since."""
        stop = bisect.bisect(self.bindings, position, key=_after)
        sure = self._last_around(stop - 1, (position, position))
        first = 0 if sure < 0 else bisect.bisect_left(self.bindings, self.bindings[sure].after, key=_after)
        return Span(self, first, stop)


def _after(binding: Binding) -> Position:
    return binding.after


class Span(NamedTuple):
    """Consecutive bindings. Unlike a list of them, it costs nothing to make or to look up, however long it is."""

    timeline: Timeline
    first: int
    stop: int

    @property
    def bindings(self) -> list[Binding]:
        return self.timeline.bindings[self.first : self.stop]

    def split(self) -> tuple["Span", "Span"]:
        """In two, at the roundest binary index, so that spans which overlap soon split into the same parts."""
        shift = (self.first ^ (self.stop - 1)).bit_length() - 1
        middle = (self.stop - 1) >> shift << shift
        return self._replace(stop=middle), self._replace(first=middle)


@dataclass(eq=False)
class Scope:
    node: ast.AST
    parent: "Scope | None" = None
    bindings: dict[str, list[Binding]] = field(default_factory=lambda: defaultdict(list))
    owners: dict[str, "Scope"] = field(default_factory=dict)
    """Where the names that it declares global or nonlocal live."""
    _timelines: dict[str, tuple[Timeline, Timeline]] = field(default_factory=dict)

    def _of(self, name: str) -> tuple[Timeline, Timeline]:
        """The bindings that are never sure to have happened, and the rest."""
        if name not in self._timelines:
            ordered = sorted(self.bindings.get(name, ()), key=_after)
            loose, placed = (each for each in ordered if not each.block), (each for each in ordered if each.block)
            self._timelines[name] = Timeline(loose), Timeline(placed)
        return self._timelines[name]

    def in_force(self, name: str, position: Position) -> list[Span]:
        spans = (timeline.in_force(position) for timeline in self._of(name))
        return [span for span in spans if span.first < span.stop]

    def ever(self, name: str) -> list[Span]:
        return [Span(timeline, 0, len(timeline.bindings)) for timeline in self._of(name) if timeline.bindings]
