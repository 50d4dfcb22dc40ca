"""The kernel that merges the pieces of the sequences that a plan has split."""

import triton
import triton.language as tl

from infinishim.kernels.attention.pieces import merge_rows, row_at
from infinishim.kernels.attention.prefill.schedule import MERGED, parts_of, pieces_in, place_of, read_sequence
from infinishim.kernels.attention.prefill.tiles import UNSPECIALIZED
from infinishim.kernels.early_launch import await_earlier_kernels, release_later_kernels

_FEW_PIECES, _MANY_PIECES = tl.constexpr(4), tl.constexpr(16)
_HEADS = tl.constexpr(4)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def merge_split_rows(
    out: tl.tensor, out_seq: tl.tensor, out_token: tl.tensor, out_head: tl.tensor, out_dim: tl.tensor,
    lse: tl.tensor, lse_seq: tl.tensor, lse_head: tl.tensor, lse_token: tl.tensor, batch: tl.tensor,
    scratch: tl.tensor, most_units: tl.tensor, Q_UNIT: tl.constexpr, HEADS: tl.constexpr, DV: tl.constexpr,
    BLOCK_DV: tl.constexpr, INVARIANT: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one block of columns of one row after another or, if rows outnumber programs, of a few heads.

    That changes the order of the sums, so `INVARIANT` rules it out.
    """
    release_later_kernels(EARLY)
    await_earlier_kernels(EARLY)
    header, _first_units, first_tokens, sequences, _units = parts_of(scratch, batch)
    rows = pieces_in(scratch, batch, most_units)
    tokens = tl.load(header + MERGED)
    together = tl.where((tokens * HEADS > tl.num_programs(0)) & (not INVARIANT), _HEADS, 1)
    parts = tl.where(together > 1, (HEADS + _HEADS - 1) // _HEADS, HEADS)
    at = tl.program_id(0)
    while at < tokens * parts:
        token, head = at // parts, at % parts * together
        place = place_of(first_tokens, batch, token)
        token -= tl.load(first_tokens + place)
        seq, pieces, stored, start, count, _origin, _first, _end = read_sequence(sequences, place)
        base = row_at(rows, (stored + token).to(tl.int64) * HEADS + head, DV)
        wide_seq, q_at = seq.to(tl.int64), (start + token).to(tl.int64)
        form = tl.where(together > 1, 0, tl.where(pieces > _FEW_PIECES, 1, 2))
        for FORM in tl.static_range(3):
            if form == FORM:
                heads = head.to(tl.int64) + tl.arange(0, 1 if FORM else _HEADS)
                merge_rows(
                    out + (wide_seq * out_seq + q_at * out_token + heads * out_head) * Q_UNIT, out_dim, lse,
                    0 if lse is None else wide_seq * lse_seq + heads * lse_head + q_at * lse_token, heads < HEADS, base,
                    0, count * HEADS, pieces, tl.program_id(1), DV, _MANY_PIECES if FORM == 1 else _FEW_PIECES,
                    BLOCK_DV,
                )  # fmt: skip
        at += tl.num_programs(0)
