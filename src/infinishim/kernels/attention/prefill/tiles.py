"""How a batch is cut into tiles of work, and which keys a tile needs.

The rows of a sequence, for one KV head, are its (token, head of the group) pairs, token first. A tile is
`BLOCK_M` such rows, so the heads of a group share each key that is loaded, and a one-token sequence is a
single tile. The host does not know the lengths. It counts slots, at least one per tile, from the shapes
alone. A kernel reads each unit of work from the planner's schedule or, without one, works it out from the lengths.
"""

import triton
import triton.language as tl

from infinishim.kernels.attention import common
from infinishim.kernels.attention.common import clamp, key_range, query_range, read_index

UNSPECIALIZED = (*common.UNSPECIALIZED, "most_units", "way", "leads")

SEARCH_WIDTH = tl.constexpr(32)
"""Entries probed at once in a search."""


@triton.jit
def ranges_of(
    seqs: tl.tensor, cu_q: tl.tensor, cu_q_step: tl.tensor, batch: tl.tensor, q_len: tl.tensor, kv_lens: tl.tensor,
    kv_lens_step: tl.tensor, cu_k: tl.tensor, cu_k_step: tl.tensor, leftpad: tl.tensor, leftpad_step: tl.tensor,
    kv_len: tl.tensor, appended: tl.tensor, capacity: tl.tensor, PACKED: tl.constexpr,
) -> tuple:  # fmt: skip
    """`query_range` and `key_range`, with no queries for those of `seqs` that are past the batch."""
    seq = tl.minimum(seqs, batch - 1)
    start, count = query_range(seq, cu_q, cu_q_step, q_len)
    origin, first, end = key_range(
        seq, kv_lens, kv_lens_step, cu_k, cu_k_step, leftpad, leftpad_step, kv_len, appended, capacity, PACKED
    )
    return start, tl.where(seqs < batch, count, 0), origin, first, end


@triton.jit
def sizes_of(
    count: tl.tensor, first: tl.tensor, end: tl.tensor, window_left: tl.tensor, window_right: tl.tensor,
    group: tl.tensor, rows: tl.tensor,
) -> tuple:  # fmt: skip
    """Each sequence's tiles for one KV head, and about how many keys the longest and the shortest of them see."""
    tiles = (count * group + rows - 1) // rows
    most = tl.where(count > 0, end - first, 0)
    fewest = most
    if window_right is not None:
        fewest = clamp(most - count + window_right, 0, most) + rows // group
        if window_left is not None:
            most = tl.minimum(most, tl.minimum(window_left + window_right, most) + rows // group + 1)
    elif window_left is not None:
        most = tl.minimum(most, tl.minimum(window_left, most) + count)
    return tiles, most.to(tl.float32), tl.minimum(fewest, most).to(tl.float32)


@triton.jit
def pieces_for(most: tl.tensor, per_key: tl.tensor) -> tl.tensor:
    """Pieces for `most` keys under a limit of `1 / per_key`, rounded alike wherever it is computed."""
    return (most * per_key).to(tl.int32) + 1


@triton.jit
def _first_slot(start: tl.tensor, seq: tl.tensor, GROUP: tl.constexpr, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Packed sequence `seq` begins at token `start`; each earlier one may end in a nearly empty tile."""
    return ((start.to(tl.int64) * GROUP + seq.to(tl.int64) * (BLOCK_M - 1)) // BLOCK_M).to(tl.int32)


@triton.jit
def _find_sequence(
    work: tl.tensor, seq: tl.tensor, span: tl.tensor, lanes: tl.tensor, cu_q: tl.tensor, cu_q_step: tl.tensor,
    q_len: tl.tensor, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tuple:  # fmt: skip
    """The sequence that owns unit `work`, its first token, its queries and `work`'s rank in it.

    A unit is a slot for one KV head. Packed sequences are searched over a `span` from `seq` on, with `lanes` that
    count up to `SEARCH_WIDTH`.
    """
    slot = work // KV_HEADS
    if cu_q is None:
        slots = (q_len * GROUP + BLOCK_M - 1) // BLOCK_M
        seq = slot // slots
        start, count = query_range(seq, cu_q, cu_q_step, q_len)
        first = seq * slots
    else:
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
    rank: tl.tensor, count: tl.tensor, keys: tl.tensor, streams: tl.tensor, group: tl.tensor, cached_keys: tl.tensor,
    rows: tl.tensor,
) -> tuple:  # fmt: skip
    """Whether unit `rank` of a sequence has work, its stream and its first row.

    A stream is one piece, of `keys` keys, of one KV head. Ranks pass over as many streams at a time as fit the L2
    cache, and within those from the last tile to the first, so that the causal tiles with most keys start first.
    """
    tiles = (count * group + rows - 1) // rows
    busy = (rank >= 0) & (rank < tiles * streams)
    rank = tl.where(busy, rank, 0)
    fitting = clamp(cached_keys // (keys + 1), 1, streams)
    passes = (streams + fitting - 1) // fitting
    together = (streams + passes - 1) // passes
    first = rank // tl.maximum(tiles * together, 1) * together
    rank -= first * tiles
    width = tl.minimum(together, streams - first)
    return busy, first + rank % width, (tiles - 1 - rank // width) * rows


@triton.jit
def tile_keys(
    row: tl.tensor, count: tl.tensor, first: tl.tensor, end: tl.tensor, window_left: tl.tensor,
    window_right: tl.tensor, group: tl.tensor, rows: tl.tensor,
) -> tuple:  # fmt: skip
    """Of the keys from `first` to `end`: the range that some row of a tile sees, then that which all see.

    The first range may be empty but never runs backwards.
    """
    earliest = end - count + row // group
    latest = end - count + tl.minimum((row + rows - 1) // group, count - 1)
    some_from, some_to, all_from, all_to = first, end, first, end
    if window_left is not None:
        some_from = tl.maximum(first, earliest - window_left)
        all_from = tl.maximum(first, latest - window_left)
    if window_right is not None:
        some_to = clamp(latest + window_right + 1, some_from, end)
        all_to = clamp(earliest + window_right + 1, some_from, end)
    return some_from, some_to, all_from, all_to


@triton.jit
def piece_keys(
    some_from: tl.tensor, some_to: tl.tensor, all_from: tl.tensor, all_to: tl.tensor, piece: tl.tensor,
    pieces: tl.tensor, block_keys: tl.tensor,
) -> tuple:  # fmt: skip
    """The ranges of `tile_keys` within one piece. Pieces share the blocks of keys evenly."""
    lowest = some_from // block_keys
    blocks = (some_to + block_keys - 1) // block_keys - lowest
    each, spare = blocks // pieces, blocks % pieces
    some_from = tl.maximum(some_from, (lowest + piece * each + piece * spare // pieces) * block_keys)
    some_to = clamp((lowest + (piece + 1) * each + (piece + 1) * spare // pieces) * block_keys, some_from, some_to)
    return some_from, some_to, tl.maximum(all_from, some_from), clamp(all_to, some_from, some_to)


@triton.jit
def whole_unit(
    unit: tl.tensor, most_units: tl.tensor, leads: tl.tensor, lanes: tl.tensor, cu_q: tl.tensor, cu_q_step: tl.tensor,
    batch: tl.tensor, q_len: tl.tensor, kv_lens: tl.tensor, kv_lens_step: tl.tensor, cu_k: tl.tensor,
    cu_k_step: tl.tensor, leftpad: tl.tensor, leftpad_step: tl.tensor, kv_len: tl.tensor, appended: tl.tensor,
    capacity: tl.tensor, window_left: tl.tensor, window_right: tl.tensor, GROUP: tl.constexpr, KV_HEADS: tl.constexpr,
    PACKED: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tuple:  # fmt: skip
    """What `read_unit` gives, for a call that is not split. Units go through the slots from the last to the first.

    There may be `leads` ahead of those, one for each sequence and KV head. They take the sequences' last tiles, so that
    no decode is left until the prompts around it have ended.
    """
    # A branch here would keep the two ranges from being read at once.
    is_lead = unit < leads
    seq, start, count, rank = _find_sequence(
        most_units - 1 - unit, tl.where(is_lead, unit // KV_HEADS, 0), tl.where(is_lead, 1, batch), lanes, cu_q,
        cu_q_step, q_len, GROUP, KV_HEADS, BLOCK_M,
    )  # fmt: skip
    origin, first, end = key_range(
        seq, kv_lens, kv_lens_step, cu_k, cu_k_step, leftpad, leftpad_step, kv_len, appended, capacity, PACKED
    )
    rank = tl.where(is_lead, tl.maximum(count * GROUP - 1, 0) // BLOCK_M * KV_HEADS + unit % KV_HEADS, rank)
    row, rows = rank // KV_HEADS * BLOCK_M, count * GROUP - tl.where(is_lead | (leads == 0), 0, BLOCK_M)
    some_from, some_to, all_from, all_to = tile_keys(row, count, first, end, window_left, window_right, GROUP, BLOCK_M)
    return (
        (rank >= 0) & (row < rows), some_from, some_to, all_from, all_to, end - count, seq, start, count,
        rank % KV_HEADS, row, unit * 0, unit * 0 - 1, origin,
    )  # fmt: skip
