"""Arrange a canonical call so that each legacy argument is still evaluated once, and in its turn."""

from collections.abc import Sequence, Set
from typing import NamedTuple

from infinishim.audit.codemod.fixer import SLOT, Canonical


class Arrangement(NamedTuple):
    hoisted: Sequence[str]
    """The legacy arguments to assign to locals first."""
    order: list[str]
    """Of the canonical arguments."""


def arrange(canonical: Canonical, active: Sequence[str], writers: Set[str]) -> Arrangement:
    """With the fewest locals.

    `active` names the legacy arguments whose turn matters, in their order, and `writers` those that may change a
    tensor. The legacy operator read its tensors after them all, and so must a rewrite that reads them itself.
    """
    texts = {name: str(value) for name, value in canonical.arguments.items()}
    outside = SLOT.findall("".join([*canonical.made.values(), *canonical.after, canonical.result]))
    fewest = max((at + 1 for at, name in enumerate(active) if name in writers and canonical.reads_early), default=0)
    for count in range(fewest, len(active)):
        inline = list(active[count:])
        slots = {name: [slot for slot in SLOT.findall(text) if slot in inline] for name, text in texts.items()}
        # Statements would run between the arguments before them and those after.
        if any(slot in inline for slot in outside):
            continue
        holders = iter(sorted((name for name in texts if slots[name]), key=lambda name: inline.index(slots[name][0])))
        order = [next(holders) if slots[name] else name for name in texts]
        if [slot for name in order for slot in slots[name]] == inline:
            return Arrangement(active[:count], order)
    return Arrangement(active, list(texts))
