"""The scratch in which decode leaves the pieces of split items, and the kernel that merges them.

Scratch holds one note per worker, then two pieces per worker: one that continues an earlier worker's
item, and one that opens an item. A piece has a row per query and head: its output, then its log-sum-exp.
A note says how many pieces an item has, which worker opened it and where its result goes. Every note
that is read was written in the same call, so scratch needs no clearing.
"""

import triton
import triton.language as tl

from .common import LOWEST, UNSPECIALIZED

_WORDS = 8
"""Words in a note. Rows are padded to a multiple of it too, which keeps them aligned."""
_NOTE = tl.constexpr(_WORDS)


def scratch_size(workers: int, rows: int, value_dim: int) -> int:
    """float32 elements for pieces of `rows` rows."""
    return workers * (_WORDS + 2 * rows * (value_dim // _WORDS + 1) * _WORDS)


@triton.jit
def piece_rows(
    scratch: tl.tensor, workers: tl.tensor, worker: tl.tensor, opens: tl.tensor, token: tl.tensor,
    head: tl.tensor, span: tl.tensor, HEADS: tl.constexpr, DV: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    row = ((2 * worker + opens.to(tl.int32)) * span + token) * HEADS + head.to(tl.int32)
    return scratch + (workers + row * (DV // _NOTE + 1)) * _NOTE


@triton.jit
def _note(scratch: tl.tensor, index: tl.tensor) -> tl.tensor:
    return scratch.to(tl.pointer_type(tl.int32)) + index * _NOTE


@triton.jit
def write_note(
    scratch: tl.tensor, index: tl.tensor, pieces: tl.tensor, opener: tl.tensor, seq: tl.tensor,
    q_start: tl.tensor, q_count: tl.tensor, wanted: tl.tensor,
) -> None:  # fmt: skip
    note = _note(scratch, index)
    tl.store(note, pieces, mask=wanted)
    tl.store(note + 1, opener, mask=wanted)
    tl.store(note + 2, seq, mask=wanted)
    tl.store(note + 3, q_start, mask=wanted)
    tl.store(note + 4, q_count, mask=wanted)


@triton.jit
def await_earlier_kernels(OVERLAP: tl.constexpr) -> None:
    """A kernel launched to overlap the one before it must call this before it touches memory."""
    if OVERLAP:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def release_later_kernels(OVERLAP: tl.constexpr) -> None:
    """Let the next kernel be scheduled. It still waits for this one's results."""
    if OVERLAP:
        tl.inline_asm_elementwise(
            "griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, is_pure=False, pack=1
        )


@triton.jit(do_not_specialize=(*UNSPECIALIZED, "workers", "span"))
def merge_pieces(
    out: tl.tensor, out_seq: tl.tensor, out_token: tl.tensor, out_head: tl.tensor, out_dim: tl.tensor,
    lse: tl.tensor, lse_seq: tl.tensor, lse_head: tl.tensor, lse_token: tl.tensor,
    scratch: tl.tensor, workers: tl.tensor, span: tl.tensor,
    Q_UNIT: tl.constexpr, HEADS: tl.constexpr, DV: tl.constexpr, BLOCK_PIECES: tl.constexpr,
    BLOCK_DV: tl.constexpr, OVERLAP: tl.constexpr, X_LATE: tl.constexpr,
) -> None:  # fmt: skip
    """One program per row of a piece and note."""
    if not X_LATE:
        release_later_kernels(OVERLAP)
    await_earlier_kernels(OVERLAP)
    if X_LATE:
        release_later_kernels(OVERLAP)
    token, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    note = _note(scratch, tl.program_id(1))
    pieces, opener, seq = tl.load(note), tl.load(note + 1), tl.load(note + 2).to(tl.int64)
    q_at, q_count = (tl.load(note + 3) + token).to(tl.int64), tl.load(note + 4)
    # Masks rather than a branch, so that the five loads above make one trip to memory.
    wanted = (pieces > 1) & (token < q_count)
    pieces = tl.where(wanted, pieces, 0)

    dims = tl.program_id(2) * BLOCK_DV + tl.arange(0, BLOCK_DV)
    top = tl.full([BLOCK_PIECES, 1], LOWEST, tl.float32)
    total = tl.zeros([BLOCK_PIECES, 1], tl.float32)
    acc = tl.zeros([BLOCK_PIECES, BLOCK_DV], tl.float32)
    for done in range(0, pieces, BLOCK_PIECES):
        index = done + tl.arange(0, BLOCK_PIECES)[:, None]
        rows = piece_rows(scratch, workers, opener + index, index == 0, token, head, span, HEADS, DV)
        log_sums = tl.load(rows + DV, mask=index < pieces, other=float("inf"))
        results = tl.load(rows + dims[None, :], mask=(index < pieces) & (dims < DV)[None, :], other=0.0)
        log_sums = tl.where(log_sums == float("inf"), float("-inf"), log_sums)
        new_top = tl.maximum(top, log_sums)
        weights, decay = tl.exp(log_sums - new_top), tl.exp(top - new_top)
        acc, total, top = acc * decay + results * weights, total * decay + weights, new_top

    if wanted:
        peak = tl.max(top)
        rescale = tl.exp(top - peak)
        weight = tl.sum(total * rescale)
        divisor = tl.where(weight == 0, 1.0, weight)
        row = out + (seq * out_seq + q_at * out_token + head.to(tl.int64) * out_head) * Q_UNIT
        result = tl.sum(acc * rescale, 0) / divisor
        tl.store(row + dims.to(tl.int64) * out_dim, result.to(out.dtype.element_ty), mask=dims < DV)
        if lse is not None:
            log_sum = tl.where(weight == 0, float("inf"), peak + tl.log(divisor))
            tl.store(lse + seq * lse_seq + head.to(tl.int64) * lse_head + q_at * lse_token, log_sum)
