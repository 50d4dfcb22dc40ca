"""The results of a row over parts of its keys, and their merging.

A piece has a row of float32 for each query and head: its output, then its log-sum-exp, then padding.
"""

import triton
import triton.language as tl

from infinishim.kernels.attention.common import LOWEST

OUTPUT = ("out", "out_seq", "out_token", "out_head", "out_dim", "lse", "lse_seq", "lse_head", "lse_token", "Q_UNIT")
"""Those of `query_arguments` that a merging kernel takes."""

_PADDING = tl.constexpr(8)


def row_words(value_dim: int) -> int:
    return (value_dim // _PADDING.value + 1) * _PADDING.value


@triton.jit
def row_at(base: tl.tensor, row: tl.tensor, DV: tl.constexpr) -> tl.tensor:
    return base + row * (DV // _PADDING + 1) * _PADDING


@triton.jit
def merge_rows(
    out: tl.tensor, out_dim: tl.tensor, lse: tl.tensor, lse_at: tl.tensor, real: tl.tensor, base: tl.tensor,
    first: tl.tensor, step: tl.tensor, pieces: tl.tensor, part: tl.tensor, DV: tl.constexpr,
    BLOCK_PIECES: tl.constexpr, BLOCK_DV: tl.constexpr,
) -> None:  # fmt: skip
    """Write block `part` of the columns behind each `real` pointer of `out`, and the log-sum-exps at `lse_at`.

    Counted from `base`, the first piece's rows begin at `first`, and those of each other piece `i` at `i * step`.
    """
    BLOCK_ROWS: tl.constexpr = real.shape[0]
    row, dims = tl.arange(0, BLOCK_ROWS), part * BLOCK_DV + tl.arange(0, BLOCK_DV)
    top = tl.full([BLOCK_ROWS], LOWEST, tl.float32)
    totals = tl.zeros([BLOCK_ROWS, BLOCK_PIECES], tl.float32)
    acc = tl.zeros([BLOCK_ROWS, BLOCK_DV], tl.float32)
    done = pieces * 0
    while done < pieces:
        index = done + tl.arange(0, BLOCK_PIECES)[None, :]
        rows = row_at(base, tl.where(index == 0, first, index * step) + row[:, None], DV)
        held = (index < pieces) & real[:, None]
        columns = dims[None, None, :]
        results = tl.load(rows[:, :, None] + columns, mask=held[:, :, None] & (columns < DV), other=0.0)
        tl.debug_barrier()  # Or the assembler waits for some loads before it starts the others.
        log_sums = tl.load(rows + DV, mask=held, other=float("inf"))
        tl.debug_barrier()
        log_sums = tl.where(log_sums == float("inf"), float("-inf"), log_sums)
        new_top = tl.maximum(top, tl.max(log_sums, 1))
        weights, decay = tl.exp(log_sums - new_top[:, None]), tl.exp(top - new_top)[:, None]
        acc = acc * decay + tl.sum(results * weights[:, :, None], 1)
        top, totals, done = new_top, totals * decay + weights, done + BLOCK_PIECES
    total = tl.sum(totals, 1)
    divisor = tl.where(total == 0, 1.0, total)
    places = out[:, None] + dims[None, :].to(tl.int64) * out_dim
    tl.store(places, (acc * (1 / divisor)[:, None]).to(out.dtype.element_ty), real[:, None] & (dims < DV)[None, :])
    if lse is not None:
        tl.store(lse + lse_at, tl.where(total == 0, float("inf"), top + tl.log(divisor)), real)
