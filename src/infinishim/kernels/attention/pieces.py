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
def merge_row(
    out: tl.tensor, out_dim: tl.tensor, base: tl.tensor, first: tl.tensor, step: tl.tensor, pieces: tl.tensor,
    part: tl.tensor, DV: tl.constexpr, BLOCK_PIECES: tl.constexpr, BLOCK_DV: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Write block `part` of the columns of the row at `out`, and return the row's log-sum-exp.

    Counted from `base`, the first piece is in row `first`, and each other piece `i` in row `i * step`.
    """
    dims = part * BLOCK_DV + tl.arange(0, BLOCK_DV)
    top = pieces * 0.0 + LOWEST
    totals = tl.zeros([BLOCK_PIECES], tl.float32)
    acc = tl.zeros([BLOCK_DV], tl.float32)
    done = pieces * 0
    while done < pieces:
        index = done + tl.arange(0, BLOCK_PIECES)
        rows = row_at(base, tl.where(index == 0, first, index * step), DV)
        held = index < pieces
        results = tl.load(rows[:, None] + dims[None, :], mask=held[:, None] & (dims < DV)[None, :], other=0.0)
        log_sums = tl.load(rows + DV, mask=held, other=float("inf"))
        log_sums = tl.where(log_sums == float("inf"), float("-inf"), log_sums)
        new_top = tl.maximum(top, tl.max(log_sums))
        weights, decay = tl.exp(log_sums - new_top), tl.exp(top - new_top)
        acc = acc * decay + tl.sum(results * weights[:, None], 0)
        top, totals, done = new_top, totals * decay + weights, done + BLOCK_PIECES
    total = tl.sum(totals)
    divisor = tl.where(total == 0, 1.0, total)
    tl.store(out + dims.to(tl.int64) * out_dim, (acc * (1 / divisor)).to(out.dtype.element_ty), mask=dims < DV)
    return tl.where(total == 0, float("inf"), top + tl.log(divisor))
