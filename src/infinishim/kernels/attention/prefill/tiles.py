"""How a batch is cut into tiles of work, and which keys a tile needs.

The rows of a sequence, for one KV head, are its (token, head of the group) pairs, token first. A tile is
`BLOCK_M` such rows, so the heads of a group share each key that is loaded, and a one-token sequence is a
single tile. The host does not know the lengths. It counts slots, at least one per tile, from the shapes
alone, and the kernel works out which tile, if any, a slot holds.
"""

from typing import Any

import triton
import triton.language as tl

from infinishim.kernels.attention import common
from infinishim.kernels.attention.common import clamp, query_range, read_index
from infinishim.kernels.attention.problem import AttentionProblem

UNSPECIALIZED = (*common.UNSPECIALIZED, "work_count", "skip_short")

SEARCH_WIDTH = tl.constexpr(32)
"""Offsets probed at once in the search for a slot's sequence."""

_CACHED_BYTES = 24 << 20
"""How much of K and V the tiles in flight may share, so that they find it in the L2 cache."""


def tile_arguments(op: AttentionProblem, rows: int, skip_short: int) -> dict[str, Any]:
    """All that a prefill kernel with tiles of `rows` rows is told about `op`."""
    if op.cu_q is None:
        slots = op.batch * triton.cdiv(op.q.shape[1] * op.group, rows)
    else:
        slots = (op.query_tokens * op.group + op.batch * (rows - 1)) // rows if op.batch else 0
    return {
        **common.query_arguments(op),
        **common.key_arguments(op),
        **common.score_arguments(op),
        "work_count": slots * op.kv_heads,
        "skip_short": skip_short,
        "CACHED_KEYS": _CACHED_BYTES // ((op.head_dim + op.value_dim) * op.k.itemsize),
        "BLOCK_M": rows,
    }


@triton.jit
def _first_slot(start: tl.tensor, seq: tl.tensor, GROUP: tl.constexpr, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Packed sequence `seq` begins at token `start`; each earlier one may end in a nearly empty tile."""
    return ((start.to(tl.int64) * GROUP + seq.to(tl.int64) * (BLOCK_M - 1)) // BLOCK_M).to(tl.int32)


@triton.jit
def find_sequence(
    work: tl.tensor, lanes: tl.tensor, cu_q: tl.tensor, cu_q_step: tl.tensor, batch: tl.tensor,
    q_len: tl.tensor, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tuple:  # fmt: skip
    """The sequence that owns unit `work`, its first token, its queries, its slots and `work`'s rank in it.

    A unit is a slot for one KV head. `lanes` counts up to `SEARCH_WIDTH`.
    """
    slot = work // KV_HEADS
    if cu_q is None:
        slots = (q_len * GROUP + BLOCK_M - 1) // BLOCK_M
        seq = slot // slots
        start, count = query_range(seq, cu_q, cu_q_step, q_len)
        first = seq * slots
    else:
        seq = slot * 0
        span = batch
        while span > 1:
            step = (span + SEARCH_WIDTH - 1) // SEARCH_WIDTH
            ahead = tl.minimum(lanes * step, span - 1)
            starts = clamp(read_index(cu_q, cu_q_step, seq + ahead), 0, q_len)
            passed = tl.max(tl.where(_first_slot(starts, seq + ahead, GROUP, BLOCK_M) <= slot, ahead, 0), 0)
            seq += passed
            span = tl.minimum(step, span - passed)
        start, count = query_range(seq, cu_q, cu_q_step, q_len)
        first = _first_slot(start, seq, GROUP, BLOCK_M)
        slots = _first_slot(start + count, seq + 1, GROUP, BLOCK_M) - first
    return seq, start, count, slots, work - first * KV_HEADS


@triton.jit
def find_tile(
    rank: tl.tensor, slots: tl.tensor, count: tl.tensor, keys: tl.tensor, skip_short: tl.tensor,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, CACHED_KEYS: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tuple:  # fmt: skip
    """Whether unit `rank` of a sequence has work, its KV head and its first row.

    Ranks pass over as many KV heads at a time as fit the L2 cache, and within those from the first tile
    to the last. Kernels take them in falling order, so that the causal tiles with most keys start first.
    """
    inside = (rank >= 0) & (rank < slots * KV_HEADS)
    rank = tl.where(inside, rank, 0)
    together = clamp(CACHED_KEYS // tl.maximum(keys, 1), 1, KV_HEADS)
    first_head = rank // tl.maximum(slots * together, 1) * together
    rank -= first_head * slots
    heads = tl.minimum(together, KV_HEADS - first_head)
    row = rank // heads * BLOCK_M
    return inside & (row < count * GROUP) & (count > skip_short), first_head + rank % heads, row


@triton.jit
def tile_keys(
    row: tl.tensor, count: tl.tensor, first: tl.tensor, end: tl.tensor, window_left: tl.tensor,
    window_right: tl.tensor, GROUP: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tuple:  # fmt: skip
    """Of the keys from `first` to `end`: the range that some row of a tile sees, then that which all see.

    The first range may be empty but never runs backwards.
    """
    earliest = end - count + row // GROUP
    latest = end - count + tl.minimum((row + BLOCK_M - 1) // GROUP, count - 1)
    some_from, some_to, all_from, all_to = first, end, first, end
    if window_left is not None:
        some_from = tl.maximum(first, earliest - window_left)
        all_from = tl.maximum(first, latest - window_left)
    if window_right is not None:
        some_to = clamp(latest + window_right + 1, some_from, end)
        all_to = clamp(earliest + window_right + 1, some_from, end)
    return some_from, some_to, all_from, all_to
