"""The kernel that merges pieces by the workers' notes, and its launch.

The workers that made an item's pieces share its rows, so each has about the same to read however the items were cut.
"""

import triton
import triton.language as tl

from infinishim.core.platform import Platform
from infinishim.core.specs import TensorSpec
from infinishim.kernels.attention.common import UNSPECIALIZED, query_arguments
from infinishim.kernels.attention.notes import first_piece, read_note
from infinishim.kernels.attention.pieces import OUTPUT, merge_rows, row_at
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.early_launch import await_earlier_kernels, early_launch_options, release_later_kernels
from infinishim.kernels.launch import Launch, padded

_TILE = tl.constexpr(1024)
"""Elements that a program reads at once. Larger tiles, and more warps than one, are slower."""
_FEWEST, _MOST = tl.constexpr(2), tl.constexpr(7)
"""The forms of tile: form `n` reads `2 ** n` pieces at once."""
_RESIDENTS = 16
"""Programs per multiprocessor."""
_SECTOR = tl.constexpr(8)
"""Words in 32 bytes. Notes begin on such a boundary."""


def merge_launch(
    op: AttentionProblem, platform: Platform, scratch: TensorSpec, notes_at: int, workers: int, rows: int
) -> Launch:
    """For `workers` notes from word `notes_at` on, each with a share of at most `rows` rows of pieces."""
    columns, query, early = min(padded(op.value_dim), 128), query_arguments(op), early_launch_options(platform)
    tiles = -(-rows * -(-op.value_dim // columns) * columns // _TILE.value)
    programs = min(tiles, max(1, _RESIDENTS * (platform.multiprocessors or 1) // max(workers, 1)))
    return Launch(
        merge_pieces, (programs, workers), op.q.device, options={"num_warps": 1, "num_stages": 1, **early},
        **{name: query[name] for name in OUTPUT}, scratch=scratch, notes_at=notes_at // _SECTOR.value, HEADS=op.heads,
        DV=op.value_dim, EARLY=bool(early), BLOCK_DV=columns,
    )  # fmt: skip


@triton.jit
def _merge_share(
    out: tl.tensor, out_seq: tl.tensor, out_token: tl.tensor, out_head: tl.tensor, out_dim: tl.tensor,
    lse: tl.tensor, lse_seq: tl.tensor, lse_head: tl.tensor, lse_token: tl.tensor, base: tl.tensor, first: tl.tensor,
    step: tl.tensor, pieces: tl.tensor, rank: tl.tensor, sharers: tl.tensor, seq: tl.tensor, q_start: tl.tensor,
    rows: tl.tensor, Q_UNIT: tl.constexpr, HEADS: tl.constexpr, DV: tl.constexpr, BLOCK_PIECES: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK_DV: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the tiles that fall to this program. A tile has `WIDTH` elements of each piece."""
    COLUMNS: tl.constexpr = WIDTH if WIDTH < BLOCK_DV else BLOCK_DV
    ROWS: tl.constexpr = WIDTH // COLUMNS
    PARTS: tl.constexpr = (DV + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0) * sharers + rank
    while tile // PARTS * ROWS < rows:
        row = tile // PARTS * ROWS + tl.arange(0, ROWS)
        q_at, head = (q_start + row // HEADS).to(tl.int64), (row % HEADS).to(tl.int64)
        merge_rows(
            out + (seq * out_seq + q_at * out_token + head * out_head) * Q_UNIT, out_dim, lse,
            0 if lse is None else seq * lse_seq + head * lse_head + q_at * lse_token, row < rows,
            row_at(base, tile // PARTS * ROWS, DV), first, step, pieces, tile % PARTS, DV, BLOCK_PIECES, COLUMNS,
        )  # fmt: skip
        tile += tl.num_programs(0) * sharers


@triton.jit(do_not_specialize=(*UNSPECIALIZED, "notes_at"))
def merge_pieces(
    out: tl.tensor, out_seq: tl.tensor, out_token: tl.tensor, out_head: tl.tensor, out_dim: tl.tensor,
    lse: tl.tensor, lse_seq: tl.tensor, lse_head: tl.tensor, lse_token: tl.tensor, scratch: tl.tensor,
    notes_at: tl.tensor, Q_UNIT: tl.constexpr, HEADS: tl.constexpr, DV: tl.constexpr, EARLY: tl.constexpr,
    BLOCK_DV: tl.constexpr,
) -> None:  # fmt: skip
    """A tile reads all pieces at once, unless tiles would then outnumber programs."""
    release_later_kernels(EARLY)
    await_earlier_kernels(EARLY)
    notes = scratch + notes_at * _SECTOR
    pieces, rank, sharers, base, first, step, seq, q_start, tokens = read_note(notes, tl.program_id(1))
    if pieces > 1:
        rows, base_row = tokens * HEADS, row_at(first_piece(notes, tl.num_programs(1)), base * HEADS, DV)
        elements, room = rows * (tl.cdiv(DV, BLOCK_DV) * BLOCK_DV), sharers * tl.num_programs(0) * _TILE
        form = pieces * 0 + _FEWEST
        for FORM in tl.static_range(_FEWEST + 1, _MOST + 1):
            form += ((pieces > 2**FORM // 2) & (elements <= room >> FORM)).to(tl.int32)
        for FORM in tl.static_range(_FEWEST, _MOST + 1):
            if form == FORM:
                _merge_share(
                    out, out_seq, out_token, out_head, out_dim, lse, lse_seq, lse_head, lse_token, base_row,
                    first * HEADS, step * HEADS, pieces, rank, sharers, seq.to(tl.int64), q_start, rows, Q_UNIT, HEADS,
                    DV, 2**FORM, _TILE // 2**FORM, BLOCK_DV,
                )  # fmt: skip
