"""The notes in which workers tell `merge.py` where their pieces are. There is one for each, ahead of the pieces.

Whatever is used was written in the same call, so scratch needs no clearing.
"""

import triton
import triton.language as tl

NOTE = tl.constexpr(16)
"""Words in a note."""


@triton.jit
def first_piece(notes: tl.tensor, workers: tl.tensor) -> tl.tensor:
    return notes + workers * NOTE


@triton.jit
def _note(notes: tl.tensor, worker: tl.tensor) -> tl.tensor:
    return notes.to(tl.pointer_type(tl.int32)) + worker * NOTE


@triton.jit
def clear_note(notes: tl.tensor, worker: tl.tensor) -> None:
    tl.store(_note(notes, worker), 0)


@triton.jit
def write_note(
    notes: tl.tensor, worker: tl.tensor, pieces: tl.tensor, rank: tl.tensor, sharers: tl.tensor, base: tl.tensor,
    first: tl.tensor, step: tl.tensor, seq: tl.tensor, q_start: tl.tensor, tokens: tl.tensor,
) -> None:  # fmt: skip
    """`worker` is number `rank` of the `sharers` that merge `pieces` of the `tokens` from `q_start` in sequence `seq`.

    `base`, `first` and `step` are those of `merge_rows`, in tokens. A single piece needs no merging.
    """
    note = _note(notes, worker)
    tl.store(note, pieces)
    tl.store(note + 1, rank)
    tl.store(note + 2, sharers)
    tl.store(note + 3, base)
    tl.store(note + 4, first)
    tl.store(note + 5, step)
    tl.store(note + 6, seq)
    tl.store(note + 7, q_start)
    tl.store(note + 8, tokens)


@triton.jit
def read_note(notes: tl.tensor, worker: tl.tensor) -> tuple:
    """The fields of `write_note`, from `pieces` on."""
    at = _note(notes, worker)
    return (
        tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5),
        tl.load(at + 6), tl.load(at + 7), tl.load(at + 8),
    )  # fmt: skip
