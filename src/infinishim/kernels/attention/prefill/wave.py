"""How a small batch is split so that all its units of work run at once, without a planner.

Every worker reads the lengths, and finds the lowest limit on a piece's keys at which the pieces do not outnumber the
workers. It leaves a note for `merge_pieces`. The pieces' rows lie by sequence, piece, token and head.
"""

import triton
import triton.language as tl

from infinishim.kernels.attention.notes import write_note
from infinishim.kernels.attention.prefill.tiles import piece_keys, pieces_for, ranges_of, sizes_of, tile_keys

WAVE_KEYS = tl.constexpr(128)
"""The lowest limit on a piece's keys."""
_HALVINGS = tl.constexpr(5)


@triton.jit
def _fitting_pieces(tiles: tl.tensor, keys: tl.tensor, workers: tl.tensor) -> tl.tensor:
    """Each sequence's pieces. Rounding up adds at most one to each tile, which brackets the pieces per key."""
    per_work = 1 / (tl.sum(tiles * keys) + 1)
    high = tl.minimum(workers * per_work, 0.9999 / WAVE_KEYS)
    low = tl.minimum(tl.maximum(workers - tl.sum(tiles), 0) * 0.999 * per_work, high)
    for _ in tl.static_range(_HALVINGS):
        middle = (low + high) / 2
        fits = tl.sum(tiles * pieces_for(keys, middle)) <= workers
        low, high = tl.where(fits, middle, low), tl.where(fits, high, middle)
    return pieces_for(keys, low)


@triton.jit
def wave_unit(
    notes: tl.tensor, worker: tl.tensor, workers: tl.tensor, lanes: tl.tensor, cu_q: tl.tensor, cu_q_step: tl.tensor,
    batch: tl.tensor, q_len: tl.tensor, kv_lens: tl.tensor, kv_lens_step: tl.tensor, cu_k: tl.tensor,
    cu_k_step: tl.tensor, leftpad: tl.tensor, leftpad_step: tl.tensor, kv_len: tl.tensor, appended: tl.tensor,
    capacity: tl.tensor, window_left: tl.tensor, window_right: tl.tensor, GROUP: tl.constexpr, KV_HEADS: tl.constexpr,
    PACKED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tuple:  # fmt: skip
    """What `read_unit` gives, for a batch that has no more sequences than `lanes`."""
    starts, counts, origins, firsts, ends = ranges_of(
        lanes, cu_q, cu_q_step, batch, q_len, kv_lens, kv_lens_step, cu_k, cu_k_step, leftpad, leftpad_step, kv_len,
        appended, capacity, PACKED,
    )  # fmt: skip
    tiles, keys, _fewest = sizes_of(counts, firsts, ends, window_left, window_right, GROUP, BLOCK_M)
    splits = _fitting_pieces(tiles * KV_HEADS, keys, workers)
    shares = tiles * KV_HEADS * splits
    earlier = tl.cumsum(shares, 0) <= worker
    seq, rank = tl.sum(earlier.to(tl.int32)), worker - tl.sum(tl.where(earlier, shares, 0))
    base = tl.sum(tl.where(earlier & (splits > 1), counts * splits, 0))

    own = (lanes == seq).to(tl.int32)
    start, count, origin = tl.sum(own * starts), tl.sum(own * counts), tl.sum(own * origins)
    first, end, pieces = tl.sum(own * firsts), tl.sum(own * ends), tl.maximum(tl.sum(own * splits), 1)
    write_note(notes, worker, pieces, rank, tl.sum(own * shares), base, 0, count, seq, start, count)

    tile, piece = rank // pieces, rank % pieces
    row = tile // KV_HEADS * BLOCK_M
    some_from, some_to, all_from, all_to = tile_keys(row, count, first, end, window_left, window_right, GROUP, BLOCK_M)
    some_from, some_to, all_from, all_to = piece_keys(some_from, some_to, all_from, all_to, piece, pieces, BLOCK_N)
    return (
        seq < batch, some_from, some_to, all_from, all_to, end - count, seq, start, count, tile % KV_HEADS, row, piece,
        tl.where(pieces > 1, base + piece * count, -1), origin,
    )  # fmt: skip
