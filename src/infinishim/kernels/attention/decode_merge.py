"""The scratch in which decode leaves the pieces of split items, and the kernel that merges them.

Scratch holds one note per worker, then two pieces per worker: one that continues an earlier worker's
item, and one that opens an item.
A note says how many pieces an item has, which worker opened it and where its result goes. It belongs
to that worker or, in a batch that has fewer sequences than workers, to the sequence. Whatever is read
was written in the same call, so scratch needs no clearing.
"""

import triton
import triton.language as tl

from infinishim.kernels.attention.common import UNSPECIALIZED
from infinishim.kernels.attention.pieces import merge_rows, row_at, row_words
from infinishim.kernels.early_launch import await_earlier_kernels, release_later_kernels

_WORDS = 8
"""Words in a note."""
_NOTE = tl.constexpr(_WORDS)


def scratch_size(workers: int, rows: int, value_dim: int) -> int:
    """float32 elements for pieces of `rows` rows."""
    return workers * (_WORDS + 2 * rows * row_words(value_dim))


@triton.jit
def first_piece(scratch: tl.tensor, workers: tl.tensor) -> tl.tensor:
    return scratch + workers * _NOTE


@triton.jit
def piece_rows(
    scratch: tl.tensor, workers: tl.tensor, worker: tl.tensor, opens: tl.tensor, token: tl.tensor,
    head: tl.tensor, piece_tokens: tl.tensor, HEADS: tl.constexpr, DV: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pointers to rows of one of a worker's two pieces."""
    row = ((2 * worker + opens.to(tl.int32)) * piece_tokens + token) * HEADS + head.to(tl.int32)
    return row_at(first_piece(scratch, workers), row, DV)


@triton.jit
def _note(scratch: tl.tensor, index: tl.tensor) -> tl.tensor:
    return scratch.to(tl.pointer_type(tl.int32)) + index * _NOTE


@triton.jit
def write_note(
    scratch: tl.tensor, index: tl.tensor, pieces: tl.tensor, opener: tl.tensor, seq: tl.tensor,
    q_start: tl.tensor, q_count: tl.tensor,
) -> None:  # fmt: skip
    note = _note(scratch, index)
    tl.store(note, pieces)
    tl.store(note + 1, opener)
    tl.store(note + 2, seq)
    tl.store(note + 3, q_start)
    tl.store(note + 4, q_count)


@triton.jit(do_not_specialize=(*UNSPECIALIZED, "workers", "piece_tokens", "form"))
def merge_pieces(
    out: tl.tensor, out_seq: tl.tensor, out_token: tl.tensor, out_head: tl.tensor, out_dim: tl.tensor,
    lse: tl.tensor, lse_seq: tl.tensor, lse_head: tl.tensor, lse_token: tl.tensor,
    scratch: tl.tensor, workers: tl.tensor, piece_tokens: tl.tensor, form: tl.tensor,
    Q_UNIT: tl.constexpr, HEADS: tl.constexpr, DV: tl.constexpr, EARLY: tl.constexpr, FEW_HEADS: tl.constexpr,
    FEW: tl.constexpr, FEW_DV: tl.constexpr, SOME: tl.constexpr, SOME_DV: tl.constexpr, MANY: tl.constexpr,
    MANY_DV: tl.constexpr,
) -> None:  # fmt: skip
    """Programs for each note, block of columns and head, which take turns at its tokens.

    By `form`, a tile has few pieces of `FEW_HEADS` heads, or some or many pieces of one.
    """
    release_later_kernels(EARLY)
    await_earlier_kernels(EARLY)
    together = tl.where(form == 0, FEW_HEADS, 1)
    parts = tl.where(form == 0, (HEADS + FEW_HEADS - 1) // FEW_HEADS, HEADS)
    token, head = tl.program_id(0) // parts, (tl.program_id(0) % parts * together).to(tl.int64)
    note = _note(scratch, tl.program_id(1))
    pieces, opener, seq = tl.load(note), tl.load(note + 1), tl.load(note + 2).to(tl.int64)
    q_start, tokens = tl.load(note + 3), tl.minimum(tl.load(note + 4), piece_tokens)
    while (pieces > 1) & (token < tokens):
        q_at = (q_start + token).to(tl.int64)
        row = out + (seq * out_seq + q_at * out_token + head * out_head) * Q_UNIT
        # A worker's piece that opens an item lies behind the one that continues another.
        base = piece_rows(scratch, workers, opener, opener * 0, token, head, piece_tokens, HEADS, DV)
        half = piece_tokens * HEADS
        lse_at = 0 if lse is None else seq * lse_seq + head * lse_head + q_at * lse_token
        for FORM in tl.static_range(3):
            if form == FORM:
                merge_rows(
                    row, out_head, out_dim, lse, lse_at, lse_head, base, half, 2 * half, pieces, HEADS - head,
                    tl.program_id(2), DV, (FEW, SOME, MANY)[FORM], (FEW_HEADS, 1, 1)[FORM],
                    (FEW_DV, SOME_DV, MANY_DV)[FORM], Q_UNIT,
                )  # fmt: skip
        token += tl.num_programs(0) // parts
