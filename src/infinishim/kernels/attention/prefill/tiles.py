"""How a batch is cut into tiles of work, and which keys a tile needs.

The rows of a sequence, for one KV head, are its (token, head of the group) pairs, token first. A tile is
`BLOCK_M` such rows, so the heads of a group share each key that is loaded, and a one-token sequence is a
single tile. The host does not know the lengths. It counts slots, at least one per tile, from the shapes
alone. A kernel finds the tile of a unit of work in the planner's schedule or, without one, works out which
tile, if any, a slot holds.
"""

import triton
import triton.language as tl

from infinishim.kernels.attention import common
from infinishim.kernels.attention.common import clamp, query_range, read_index
from infinishim.kernels.attention.prefill.schedule import SEARCH_WIDTH

UNSPECIALIZED = (*common.UNSPECIALIZED, "slots", "has_plan")


@triton.jit
def _first_slot(start: tl.tensor, seq: tl.tensor, GROUP: tl.constexpr, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Packed sequence `seq` begins at token `start`; each earlier one may end in a nearly empty tile."""
    return ((start.to(tl.int64) * GROUP + seq.to(tl.int64) * (BLOCK_M - 1)) // BLOCK_M).to(tl.int32)


@triton.jit
def find_sequence(
    work: tl.tensor, lanes: tl.tensor, cu_q: tl.tensor, cu_q_step: tl.tensor, batch: tl.tensor,
    q_len: tl.tensor, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tuple:  # fmt: skip
    """The sequence that owns unit `work`, its first token, its queries and `work`'s rank in it.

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
    return seq, start, count, work - first * KV_HEADS


@triton.jit
def find_tile(
    rank: tl.tensor, count: tl.tensor, keys: tl.tensor, pieces: tl.tensor, GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr, CACHED_KEYS: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tuple:  # fmt: skip
    """Whether unit `rank` of a sequence has work, its KV head, its first row and its piece.

    A stream is one piece of one KV head's keys. Ranks pass over as many streams at a time as fit the L2 cache,
    and within those from the last tile to the first, so that the causal tiles with most keys start first.
    """
    tiles, streams = (count * GROUP + BLOCK_M - 1) // BLOCK_M, KV_HEADS * pieces
    busy = (rank >= 0) & (rank < tiles * streams)
    rank = tl.where(busy, rank, 0)
    fitting = clamp(CACHED_KEYS // (keys // pieces + 1), 1, streams)
    together = tl.cdiv(streams, tl.cdiv(streams, fitting))
    first = rank // tl.maximum(tiles * together, 1) * together
    rank -= first * tiles
    width = tl.minimum(together, streams - first)
    stream = first + rank % width
    return busy, stream % KV_HEADS, (tiles - 1 - rank // width) * BLOCK_M, stream // KV_HEADS


@triton.jit
def tile_keys(
    row: tl.tensor, count: tl.tensor, first: tl.tensor, end: tl.tensor, window_left: tl.tensor,
    window_right: tl.tensor, piece: tl.tensor, pieces: tl.tensor, GROUP: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple:  # fmt: skip
    """Of the keys from `first` to `end`: the range that some row of a tile sees, then that which all see.

    Both are cut to one of `pieces`, which share the blocks of keys evenly. The first range may be empty but
    never runs backwards.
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
    if pieces > 1:
        lowest = some_from // BLOCK_N
        each, spare = (tl.cdiv(some_to, BLOCK_N) - lowest) // pieces, (tl.cdiv(some_to, BLOCK_N) - lowest) % pieces
        some_from = tl.maximum(some_from, (lowest + piece * each + piece * spare // pieces) * BLOCK_N)
        some_to = clamp((lowest + (piece + 1) * each + (piece + 1) * spare // pieces) * BLOCK_N, some_from, some_to)
        all_from, all_to = tl.maximum(all_from, some_from), clamp(all_to, some_from, some_to)
    return some_from, some_to, all_from, all_to
