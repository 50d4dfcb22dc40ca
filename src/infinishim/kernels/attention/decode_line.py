"""How decode shares out its work, on the device and from the lengths alone.

An item is up to `SPAN` queries of one sequence. The keys of all items are laid end to end on a line that
counts in steps of `2 ** grain` keys, and each worker takes an equal stretch. A gap between sequences
stands for the time it takes to start on one, and so do as many steps without keys behind each of several items.
An empty sequence takes one step, so that it is visited.
If sequences are equally long, each gets as many whole workers instead, unless that makes a stretch longer.

A worker has room for two pieces: one that continues an earlier worker's item, then one that opens an item. The
workers that continue an item share its merging.
"""

import triton
import triton.language as tl

from infinishim.kernels.attention.common import key_range, query_range
from infinishim.kernels.attention.notes import first_piece, write_note
from infinishim.kernels.attention.pieces import row_at

SCAN = tl.constexpr(256)
"""Sequences whose lengths are read at once."""


@triton.jit
def measure(
    seq: tl.tensor, cu_q: tl.tensor, cu_q_step: tl.tensor, q_len: tl.tensor,
    kv_lens: tl.tensor, kv_lens_step: tl.tensor, cu_k: tl.tensor, cu_k_step: tl.tensor, leftpad: tl.tensor,
    leftpad_step: tl.tensor, kv_len: tl.tensor, appended: tl.tensor, capacity: tl.tensor,
    window_left: tl.tensor, grain: tl.tensor, gap: tl.tensor, SPAN: tl.constexpr, PACKED: tl.constexpr,
) -> tuple:  # fmt: skip
    """A sequence's queries, the keys that any of them sees, and the steps of one item and of all."""
    q_start, q_count = query_range(seq, cu_q, cu_q_step, q_len)
    origin, first, end = key_range(
        seq, kv_lens, kv_lens_step, cu_k, cu_k_step, leftpad, leftpad_step, kv_len, appended, capacity, PACKED
    )
    if cu_q is not None:
        end = tl.where(q_count > 0, end, first)
    if window_left is not None:
        first = tl.maximum(first, tl.maximum(end - q_count, 0) - window_left)
    items = (tl.maximum(q_count, 1) - 1) // SPAN + 1
    if cu_q is not None:
        # The host cannot bound this line, since offsets that fall give several sequences the same queries.
        items = items.to(tl.int64)
    steps = tl.where(first < end, ((end - 1) >> grain) - (first >> grain) + 1, 1) + tl.where(items > 1, gap, 0)
    return q_start, q_count, origin, first, end, steps, steps * items


@triton.jit
def find_stretch(
    scan: tl.tensor, worker: tl.tensor, workers: tl.tensor, batch: tl.tensor, gap: tl.tensor,
    cu_q: tl.tensor, cu_q_step: tl.tensor, q_len: tl.tensor, kv_lens: tl.tensor,
    kv_lens_step: tl.tensor, cu_k: tl.tensor, cu_k_step: tl.tensor, leftpad: tl.tensor,
    leftpad_step: tl.tensor, kv_len: tl.tensor, appended: tl.tensor, capacity: tl.tensor,
    window_left: tl.tensor, grain: tl.tensor, SPAN: tl.constexpr, PACKED: tl.constexpr,
) -> tuple:  # fmt: skip
    """Every worker's share, where this one starts and stops, its first sequence and where that starts."""
    lengths = scan * 0
    if cu_q is not None:
        lengths = lengths.to(tl.int64)
    scanned = worker * 0
    while scanned < batch:
        seqs = scanned + scan
        _q_start, _q_count, _origin, _first, _end, _steps, seq_steps = measure(
            tl.minimum(seqs, batch - 1), cu_q, cu_q_step, q_len, kv_lens, kv_lens_step, cu_k,
            cu_k_step, leftpad, leftpad_step, kv_len, appended, capacity, window_left, grain, gap, SPAN, PACKED,
        )  # fmt: skip
        lengths += tl.where(seqs < batch, seq_steps + gap, 0)
        scanned += SCAN
    line = tl.sum(lengths) - gap
    share = (line + workers - 1) // workers
    at = worker * share
    stop = tl.minimum(at + share, line)

    seq, seq_at, searching = worker * 0, at * 0, (at < stop) & (batch > 1)
    if (batch > 1) & (batch <= tl.minimum(workers, SCAN)):
        steps, each = tl.max(lengths) - gap, workers // batch
        part = (steps + each - 1) // each
        if ((steps + gap) * batch == line + gap) & (part <= share):
            share, at, seq, searching = part, worker * part, worker // each, searching & False
            seq_at = seq * each * part
            stop = tl.where(seq < batch, tl.minimum(at + part, seq_at + steps), at)
    while searching:
        if batch > SCAN:  # Otherwise `lengths` holds each sequence's own already.
            _q_start, _q_count, _origin, _first, _end, _steps, seq_steps = measure(
                tl.minimum(seq + scan, batch - 1), cu_q, cu_q_step, q_len, kv_lens,
                kv_lens_step, cu_k, cu_k_step, leftpad, leftpad_step, kv_len, appended, capacity, window_left,
                grain, gap, SPAN, PACKED,
            )  # fmt: skip
            lengths = seq_steps + gap
        passed = seq_at + tl.cumsum(lengths, 0) - gap <= at
        count = tl.sum(passed.to(tl.int32))
        seq += count
        seq_at += tl.sum(tl.where(passed, lengths, 0))
        searching = count == SCAN
    return share, tl.maximum(at, seq_at), stop, seq, seq_at


@triton.jit
def key_at(first: tl.tensor, steps: tl.tensor, grain: tl.tensor) -> tl.tensor:
    """The key at which an item that begins with key `first` has gone `steps` steps."""
    return ((first >> grain) + steps.to(tl.int32)) << grain


@triton.jit
def find_item(
    at: tl.tensor, stop: tl.tensor, seq: tl.tensor, seq_at: tl.tensor, steps: tl.tensor, seq_steps: tl.tensor
) -> tuple:
    """The item of its sequence that lies at `at`, where that starts, and where this worker's part of it ends."""
    item = seq * 0
    if seq_steps > steps:
        item = ((at - seq_at) // steps).to(tl.int32)
    item_at = seq_at + item.to(at.dtype) * steps
    return item, item_at, tl.minimum(item_at + steps, stop)


@triton.jit
def move_on(until: tl.tensor, seq: tl.tensor, seq_at: tl.tensor, seq_steps: tl.tensor, gap: tl.tensor) -> tuple:
    """Where a worker goes on once it has reached `until`, in which sequence, and where that starts."""
    finished = until == seq_at + seq_steps
    at = tl.where(finished, until + gap, until)
    return at, seq + finished.to(tl.int32), tl.where(finished, at, seq_at)


@triton.jit
def piece_rows(
    scratch: tl.tensor, workers: tl.tensor, worker: tl.tensor, opens: tl.tensor, token: tl.tensor,
    head: tl.tensor, piece_tokens: tl.tensor, HEADS: tl.constexpr, DV: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pointers to rows of one of a worker's two pieces."""
    row = ((2 * worker + opens.to(tl.int32)) * piece_tokens + token) * HEADS + head.to(tl.int32)
    return row_at(first_piece(scratch, workers), row, DV)


@triton.jit
def note_item(
    scratch: tl.tensor, worker: tl.tensor, share: tl.tensor, item_at: tl.tensor, steps: tl.tensor,
    piece_tokens: tl.tensor, seq: tl.tensor, q_start: tl.tensor, q_count: tl.tensor,
) -> None:  # fmt: skip
    """Note that `worker` continues the item which takes `steps` from `item_at` on, where each worker has a `share`."""
    opener = item_at // share
    sharers = (item_at + steps - 1) // share - opener
    write_note(
        scratch, worker, sharers + 1, worker - opener - 1, sharers, 2 * opener * piece_tokens, piece_tokens,
        2 * piece_tokens, seq, q_start, tl.minimum(q_count, piece_tokens),
    )  # fmt: skip
