"""Tell whether a legacy C++ call is only the fallback of a canonical one."""

import bisect
from collections.abc import Iterator, Sequence

from infinishim.audit.scan.cpp_lexer import END_OF_DIRECTIVE

_LEAVES = ("return", "continue", "break")


class Branches:
    """The `if` statements among a file's tokens. Broken source gives ranges of no meaning, but never an error."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self._tokens = tokens
        self._ends: dict[int, int] = {}  # from an opening bracket, or an `if`, to the token after its end
        blocks, stack = {}, []
        for at, token in enumerate(tokens):
            if token in ("(", "{"):
                stack.append(at)
            elif token in (")", "}") and stack:
                self._ends[stack.pop()] = at + 1
            elif token == "if" and stack:
                blocks[at] = stack[-1]
        # From the last, so that an `else if` is known before the `if` that it belongs to.
        self._arms = [self._arms_of(at, self._ends.get(block, at)) for at, block in reversed(blocks.items())]

    def alternatives(self, calls: Sequence[int], others: Sequence[int]) -> Iterator[int]:
        """Those of `calls` that run in place of one of `others`. Both are ascending indices of tokens."""

        def holds_another(arm: range) -> bool:
            return bisect.bisect_left(others, arm.start) < bisect.bisect_left(others, arm.stop)

        opposite = [b for pair in self._arms for a, b in (pair, pair[::-1]) if holds_another(a)]
        reached = 0
        for arm in sorted(opposite, key=lambda arm: arm.start):
            last = bisect.bisect_left(calls, arm.stop)
            yield from calls[max(reached, bisect.bisect_left(calls, arm.start)) : last]
            reached = max(reached, last)

    def _token(self, at: int) -> str:
        return self._tokens[at] if at < len(self._tokens) else "}"

    def _arms_of(self, at: int, end_of_block: int) -> tuple[range, range]:
        """What runs if the condition holds, and what runs only if it does not."""
        first = self._ends.get(at + 1 + (self._token(at + 1) == "constexpr"), at + 1)
        end = self._ends[at] = self._end_of_statement(first)
        after = self._past_directives(end)
        if self._token(after) == "else":
            self._ends[at] = self._end_of_statement(after + 1)
            return range(first, end), range(after, self._ends[at])
        return range(first, end), range(end, end_of_block if self._leaves(first) else end)

    def _past_directives(self, at: int) -> int:
        while self._token(at).startswith("#"):
            while at < len(self._tokens) and self._tokens[at] != END_OF_DIRECTIVE:
                at += 1
            at += 1
        return at

    def _end_of_statement(self, at: int) -> int:
        at = self._past_directives(at)
        while (token := self._token(at)) not in (";", "}"):
            if token == "if" or (token == "{" and self._tokens[at - 1] in (")", "else", "]", END_OF_DIRECTIVE)):
                return self._ends.get(at, at + 1)
            at = self._ends.get(at, at + 1)
        return at + (token == ";")

    def _leaves(self, first: int) -> bool:
        """Whether the statement at `first` is, or holds at its own level, a `return` or the like."""
        if self._token(first) != "{":
            return self._token(first) in _LEAVES
        at = first + 1
        while self._token(at) not in ("}", *_LEAVES):
            at = self._ends.get(at, at + 1)
        return self._token(at) != "}"
