"""The kernel that merges the pieces of a prefill's split sequences."""

import triton
import triton.language as tl

from infinishim.kernels.attention.common import UNSPECIALIZED
from infinishim.kernels.attention.pieces import merge_row, row_at
from infinishim.kernels.attention.prefill.schedule import MERGED, parts_of, pieces_in, place_of, read_sequence
from infinishim.kernels.early_launch import await_earlier_kernels, release_later_kernels

_FEW_PIECES, _MANY_PIECES = tl.constexpr(4), tl.constexpr(16)


@triton.jit(do_not_specialize=(*UNSPECIALIZED, "most_units"))
def merge_split_rows(
    out: tl.tensor, out_seq: tl.tensor, out_token: tl.tensor, out_head: tl.tensor, out_dim: tl.tensor,
    lse: tl.tensor, lse_seq: tl.tensor, lse_head: tl.tensor, lse_token: tl.tensor, scratch: tl.tensor,
    batch: tl.tensor, most_units: tl.tensor, Q_UNIT: tl.constexpr, HEADS: tl.constexpr, DV: tl.constexpr, BLOCK_DV: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one block of columns of one row after another."""
    release_later_kernels(EARLY)
    await_earlier_kernels(EARLY)
    header, _first_units, first_tokens, sequences, _units = parts_of(scratch, batch)
    rows = pieces_in(scratch, batch, most_units)
    at, count_of_rows = tl.program_id(0), tl.load(header + MERGED) * HEADS
    while at < count_of_rows:
        place = place_of(first_tokens, batch, at // HEADS)
        token = at // HEADS - tl.load(first_tokens + place)
        seq, pieces, stored, start, count, _origin, _first, _end = read_sequence(sequences, place)
        base = row_at(rows, (stored + token).to(tl.int64) * HEADS + at % HEADS, DV)
        seq, q_at, head = seq.to(tl.int64), (start + token).to(tl.int64), (at % HEADS).to(tl.int64)
        row, part = out + (seq * out_seq + q_at * out_token + head * out_head) * Q_UNIT, tl.program_id(1)
        if pieces > _FEW_PIECES:
            log_sum = merge_row(row, out_dim, base, 0, count * HEADS, pieces, part, DV, _MANY_PIECES, BLOCK_DV)
        else:
            log_sum = merge_row(row, out_dim, base, 0, count * HEADS, pieces, part, DV, _FEW_PIECES, BLOCK_DV)
        if lse is not None:
            tl.store(lse + seq * lse_seq + head * lse_head + q_at * lse_token, log_sum)
        at += tl.num_programs(0)
