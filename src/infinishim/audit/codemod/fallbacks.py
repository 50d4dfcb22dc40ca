"""Notice a legacy call that a module keeps as the alternative to a canonical one, for a build that lacks that."""

import ast
from collections import defaultdict
from collections.abc import Container, Iterator
from functools import cache, cached_property

from infinishim.audit.codemod.facts import PACKAGES
from infinishim.audit.codemod.handlers import BROAD_ERRORS, LOOKUP_ERRORS, errors_caught, function_around, is_within
from infinishim.audit.scan.findings import LEGACY
from infinishim.audit.scan.python_names import Names, last_word, start
from infinishim.routing.catalogue import OPS

Way = tuple[ast.AST, object]
"""A choice, and one of its arms."""

_SUCCESSORS = frozenset(str(entry.successor) for entry in LEGACY)


class Fallbacks:
    """Of one module. A call is reached where it stands, and wherever its function is named."""

    def __init__(self, names: Names, excused: Container[int]) -> None:
        self._names, self._excused = names, excused
        self._ways_into = cache(self._find_ways_into)
        self._rival_of_function = cache(self._find_rival_of_function)

    def rival(self, callee: ast.AST, successor: str) -> int | None:
        """The line of a use of `successor` that some choice prefers to `callee`."""
        if not (rivals := self._rivals.get(successor)):
            return None
        function = function_around(callee, self._names.parents)
        ways = self._ways_into(function)
        for choice, arm in self._ways_to(callee):
            for other, line in rivals.get(choice, {}).items():
                if other != arm and (choice, other) not in ways:
                    return line
        return self._rival_of_function(function, successor)

    def _find_rival_of_function(self, function: str, successor: str) -> int | None:
        ways, rivals = self._ways_into(function), self._rivals[successor]
        each = (
            (choice, *rival) for choice in {choice for choice, _ in ways} for rival in rivals.get(choice, {}).items()
        )
        return min((line for choice, arm, line in each if (choice, arm) not in ways), default=None)

    def _arms(self, node: ast.AST) -> Iterator[Way]:
        """Innermost first, and on through the definitions that hold `node`."""
        while parent := self._names.parents.get(node):
            if isinstance(parent, ast.If):
                yield parent, is_within(node, parent.body)
            elif isinstance(parent, ast.IfExp | ast.Match | ast.BoolOp):
                yield parent, node
            elif hasattr(parent, "handlers"):
                yield parent, node if isinstance(node, ast.ExceptHandler) else None
            node = parent

    def _ways_to(self, node: ast.AST) -> list[Way]:
        """A whole scope counts as a choice too, as one branch may return before another is reached."""
        arms = list(self._arms(node))
        is_tried = not errors_caught(node, self._names.parents).isdisjoint(LOOKUP_ERRORS | BROAD_ERRORS)
        return [*arms, (self._names.reads[node].node, (*arms[:1], is_tried))]

    def _find_ways_into(self, function: str) -> set[Way]:
        return {way for node in self._mentions.get(function, ()) for way in self._ways_to(node)}

    @cached_property
    def _mentions(self) -> dict[str, list[ast.Name | ast.Attribute]]:
        found = defaultdict(list)
        for node in self._names.reads:
            if isinstance(node, ast.Name | ast.Attribute):
                found[last_word(node)].append(node)
        return found

    @cached_property
    def _rivals(self) -> dict[str, dict[ast.AST, dict[object, int]]]:
        """By canonical operator, choice and arm: the line of a use that it leads to."""
        found: dict[str, dict[ast.AST, dict[object, int]]] = defaultdict(dict)
        followed = set()
        for node, name in self._canonical_uses():
            function, ways = function_around(node, self._names.parents), self._ways_to(node)
            if (function, name) not in followed:
                followed.add((function, name))
                ways += self._ways_into(function)
            for choice, arm in ways:
                found[name].setdefault(choice, {}).setdefault(arm, start(node)[0])
        return found

    def _canonical_uses(self) -> Iterator[tuple[ast.AST, str]]:
        words = self._names.carriers(_SUCCESSORS)
        for node in self._names.reads:
            if last_word(node) in words and start(node)[0] not in self._excused:
                for module, _, name in (meaning.name.rpartition(".") for meaning in self._names.meanings(node)):
                    if module in PACKAGES and module.endswith(OPS):
                        yield node, name
