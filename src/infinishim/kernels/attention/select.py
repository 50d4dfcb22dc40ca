"""Choose the Triton kernels for an attention call, from its metadata alone."""

from collections.abc import Iterator

import triton

from infinishim.core.platform import Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import Runner
from infinishim.kernels.attention import append, decode, prefill
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.launch import needs_tritons_launcher

_DECODE_ROWS = 16
"""Up to this many (query, head) rows per sequence and KV head, the decode kernel beats Hopper's prefill kernel."""
_FEW_QUERIES = 4
"""Up to this many queries per sequence, it beats the portable one whatever the group."""


def prepare(op: AttentionProblem, platform: Platform) -> Runner:
    """A runner that never syncs, and never leaves its tensors whatever the indices hold.

    A length counts as the nearest value in [0, capacity], and an offset as the nearest inside its tensor;
    a sequence whose offsets fall is empty. A page id or cache row outside the pool reads the nearest one,
    so that sequence's rows are attention over the wrong keys and other rows are unaffected. A new key
    that has no slot, or whose page or row is outside the pool, is not written.
    """
    if op.k_new is not None:
        return append.prepare(op, platform, lambda appended: _prepare_reading(appended, platform))
    return _prepare_reading(op, platform)


def notes(op: AttentionProblem, platform: Platform) -> Iterator[Reason]:
    """Why `op` gets a slower kernel or launch than the platform's best, if it does."""
    if not _is_decode(op, platform):
        yield from prefill.notes(op, platform)
    if platform.vendor == "nvidia" and needs_tritons_launcher(op.q.device):
        why = f"the driver cannot take Triton {triton.__version__}'s kernels"
        yield Reason("slower-kernel", f"launches through Triton, at more host time: {why}")


def _prepare_reading(op: AttentionProblem, platform: Platform) -> Runner:
    if _is_decode(op, platform):
        return decode.prepare(op, platform, op.most_queries)
    return prefill.prepare(op, platform)


def _is_decode(op: AttentionProblem, platform: Platform) -> bool:
    """The two kernels round differently, so under `batch_invariant` one of them takes every call."""
    queries = op.most_queries
    if op.batch_invariant:
        return False
    if queries == 1 or queries * op.group <= _DECODE_ROWS:
        return True
    few = queries <= _FEW_QUERIES or queries * op.group <= decode.MAX_ROWS
    return few and not prefill.suits_hopper(op, platform)
