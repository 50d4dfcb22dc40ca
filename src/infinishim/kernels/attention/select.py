"""Choose the Triton kernels for an attention call, from its metadata alone."""

from infinishim.core.platform import Platform
from infinishim.core.views import Runner
from infinishim.kernels.attention import append, decode
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.launch import in_order

_FEW_QUERIES = 4
"""Up to this many queries per sequence, reading the keys outweighs the arithmetic whatever the group."""
_LONG_KEYS = 8192
"""Beyond this many keys, a short sequence that one prefill program walks alone can outlast the whole batch."""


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


def _prepare_reading(op: AttentionProblem, platform: Platform) -> Runner:
    if op.batch == 0:
        return lambda args: None
    queries = _likely_queries(op)
    if queries <= _FEW_QUERIES or queries * op.group <= decode.MAX_ROWS:
        return decode.prepare(op, platform, queries)
    from infinishim.kernels.attention import prefill

    if not _may_mix_long_decodes(op, queries):
        return prefill.prepare(op, platform)
    short = max(1, decode.MIN_ROWS // op.group)
    return in_order(prefill.prepare(op, platform, short), decode.prepare(op, platform, short, only_short=True))


def _may_mix_long_decodes(op: AttentionProblem, queries: int) -> bool:
    uniform = op.query_tokens == op.batch * queries
    return not uniform and min(op.capacity, op.max_k or op.capacity) > _LONG_KEYS


def _likely_queries(op: AttentionProblem) -> int:
    """The most queries of one sequence, unless some are empty or the hint is wrong. Only speed depends on it."""
    if op.cu_q is None:
        return op.q.shape[1]
    longest = max(1, op.query_tokens - op.batch + 1)
    return max(1, min(longest, op.max_q or longest))
