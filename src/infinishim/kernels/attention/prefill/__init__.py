"""Attention for sequences of many queries, a tile of queries at a time.

No index is trusted. A length is clamped to [0, capacity], an offset to its tensor, and a page id or cache
row to the pool, so a sequence with a wild index attends to whatever the clamped one names. If query
offsets fall, the rows of `out` that they cover twice or not at all are unspecified. Nothing outside the
call's tensors is read or written.
"""

from infinishim.core.platform import Platform
from infinishim.core.views import Runner
from infinishim.kernels.attention.prefill import portable
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.launch import TRITON_VERSION

__all__ = ["prepare"]

_TESTED_GLUON = (3, 6)
"""The Triton release that the Hopper kernel has run on. Its language, Gluon, changes between releases."""


def prepare(op: AttentionProblem, platform: Platform, skip_short: int = 0) -> Runner:
    """One launch that answers `op`, but leaves sequences of at most `skip_short` queries unwritten.

    Keys in `op.k_new` must be in the cache, and rotary applied to the queries, before it runs.
    """
    if (platform.vendor, platform.capability) == ("nvidia", (9, 0)) and TRITON_VERSION == _TESTED_GLUON:
        from infinishim.kernels.attention.prefill import hopper

        if hopper.accepts(op):
            return hopper.prepare(op, platform, skip_short)
    return portable.prepare(op, platform, skip_short)
