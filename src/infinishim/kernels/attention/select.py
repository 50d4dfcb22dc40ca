"""Choose the Triton kernels for an attention call, from its metadata alone."""

from collections.abc import Iterable

from infinishim.core.platform import Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import Runner
from infinishim.kernels.attention import append, decode, prefill
from infinishim.kernels.attention.problem import AttentionProblem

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


def notes(op: AttentionProblem, platform: Platform) -> Iterable[Reason]:
    """Why `op` gets a slower kernel than the platform's best, if it does."""
    return () if _is_decode(op, platform) else prefill.notes(op, platform)


def _prepare_reading(op: AttentionProblem, platform: Platform) -> Runner:
    if _is_decode(op, platform):
        return decode.prepare(op, platform, _likely_queries(op))
    return prefill.prepare(op, platform)


def _is_decode(op: AttentionProblem, platform: Platform) -> bool:
    """The two kernels round differently, so under `batch_invariant` one of them takes every call."""
    queries = _likely_queries(op)
    if op.batch_invariant:
        return False
    if queries == 1 or queries * op.group <= _DECODE_ROWS:
        return True
    few = queries <= _FEW_QUERIES or queries * op.group <= decode.MAX_ROWS
    return few and not prefill.suits_hopper(op, platform)


def _likely_queries(op: AttentionProblem) -> int:
    """The most queries of one sequence, unless some are empty or the hint is wrong. Only speed depends on it."""
    if op.cu_q is None:
        return op.q.shape[1]
    longest = max(1, op.query_tokens - op.batch + 1)
    return max(1, min(longest, op.max_q or longest))
