"""A call's sizes choose among several kernels. All are compiled at the first call, so that no later one waits."""

from collections.abc import Callable, Hashable

from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.launch import Steps, compiled_together

_ready: set[tuple[Hashable, bool, bool]] = set()
"""The variants whose alternatives are compiled, each with the call's `batch_invariant` and trait."""


def with_alternatives(
    op: AttentionProblem, build: Callable[[], Steps], *alternatives: Callable[[], object], trait: bool = False
) -> Steps:
    """`build()`. The first call of a kind also builds the `alternatives`, and drops their results.

    `trait` tells kinds apart that differ only in their alternatives.
    """
    with compiled_together() as launches:
        steps = build()
        if is_new := any((launch.variant, op.batch_invariant, trait) not in _ready for launch in launches):
            for alternative in alternatives:
                alternative()
    if is_new:
        _ready.update((launch.variant, op.batch_invariant, trait) for launch in launches)
    return steps
