"""Tiles from the line of `decode_line.py`, with the pieces and notes that `merge.py` reads."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from infinishim.kernels.attention.decode_line import SCAN, find_item, find_stretch, key_at, measure, move_on, note_item
from infinishim.kernels.attention.hopper.feed import load_tile
from infinishim.kernels.attention.hopper.shared import Shared
from infinishim.kernels.attention.notes import clear_note


@gluon.jit
def load_stretch(
    shared: Shared, q: gl.tuple, k: gl.tuple, v: gl.tuple, k_matrix: gl.tensor, v_matrix: gl.tensor, offsets: gl.tuple,
    lengths: gl.tuple, paging: gl.tuple, windows: gl.tuple, line: gl.tuple, scratch: gl.tensor, GROUP: gl.constexpr,
    KV_HEADS: gl.constexpr, PAGE: gl.constexpr, PACKED: gl.constexpr, D: gl.constexpr, DV: gl.constexpr,
    NEAR: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Load a tile for each item of this program's stretch, and return their number."""
    cu_q, cu_q_step, batch, q_len = offsets
    window_left, window_right = windows
    workers, piece_tokens, grain, gap = line
    SPAN: gl.constexpr = max(shared.q.shape[0] * shared.q.shape[1] // GROUP, 1)
    worker, lane = gl.program_id(0) // KV_HEADS, gl.program_id(0) % KV_HEADS
    scan = gl.arange(0, SCAN, gl.BlockedLayout([2], [32], [4], [0]))
    share, at, stop, seq, seq_at = find_stretch(
        scan, worker, workers, batch, gap, cu_q, cu_q_step, q_len, *lengths, window_left, grain, SPAN, PACKED
    )
    if lane == 0:
        clear_note(scratch, worker)
    stage, phase, tile = 0, 0, 0
    while at < stop:
        q_start, q_count, origin, first, end, steps, seq_steps = measure(
            seq, cu_q, cu_q_step, q_len, *lengths, window_left, grain, gap, SPAN, PACKED
        )
        item, item_at, until = find_item(at, stop, seq, seq_at, steps, seq_steps)
        low = gl.maximum(key_at(first, at - item_at, grain), first)
        high = gl.minimum(key_at(first, until - item_at, grain), end)
        opens = at == item_at
        start, count = q_start + item * SPAN, gl.minimum(q_count - item * SPAN, SPAN)
        position = end - q_count + item * SPAN
        all_from, all_to = low, high
        if window_left is not None:
            all_from = gl.maximum(low, position + count - 1 - window_left)
        if window_right is not None:
            all_to = gl.minimum(high, position + window_right + 1)
        stored = gl.where(until - at == steps, -1, (2 * worker + opens.to(gl.int32)) * piece_tokens)
        unit = (
            opens, low, high, all_from, all_to, position, seq, start, count, lane, seq * 0, 1 - opens.to(gl.int32),
            stored, origin,
        )  # fmt: skip
        stage, phase = load_tile(
            shared, stage, phase, tile, unit, q, k, v, k_matrix, v_matrix, paging, GROUP, PAGE, D, DV, NEAR
        )
        tile += 1
        if (at > item_at) & (lane == 0):
            note_item(scratch, worker, share, item_at, steps, piece_tokens, seq, start, count)
        at, seq, seq_at = move_on(until, seq, seq_at, seq_steps, gap)
    return tile
