"""From one block's products to its weights, in the register layout of the tensor cores."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from infinishim.kernels.attention.common import LOG2_E, modify
from infinishim.kernels.attention.hopper.shared import Plan

SUMS = gl.constexpr(8)
"""Partial sums of weights that are kept for each row."""
_SLACK = gl.constexpr(4.0)
"""How far, in base 2, a score may exceed its row's running maximum before that is raised."""


class Sight(NamedTuple):
    """For each row: where it stands, the first and the last key that it sees, and its ALiBi slope."""

    position: gl.tensor
    lowest: gl.tensor
    highest: gl.tensor
    slopes: gl.tensor


@gluon.jit
def per_row(vector: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """`vector` in the layout of a column of `tile`. Only its type changes."""
    return gl.convert_layout(vector, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)


@gluon.jit
def sight_of(plan: Plan, rows: gl.tensor, windows: gl.tuple, biases: gl.tuple, GROUP: gl.constexpr) -> Sight:
    window_left, window_right = windows
    alibi, alibi_seq, alibi_step = biases
    position = plan.position + (rows // GROUP).to(gl.int32)
    lowest = gl.zeros_like(position) + plan.some_from
    highest = gl.zeros_like(position) + (plan.some_to - 1)
    slopes = gl.zeros_like(position)
    if window_left is not None:
        lowest = gl.maximum(lowest, position - window_left)
    if window_right is not None:
        highest = gl.minimum(highest, position + window_right)
    if alibi is not None:
        head = (plan.kv_head * GROUP + rows % GROUP).to(gl.int64)
        slopes = gl.load(alibi + plan.seq.to(gl.int64) * alibi_seq + head * alibi_step)
    return Sight(position, lowest, highest, slopes)


@gluon.jit
def scores_of(
    scores: gl.tensor, key: gl.tensor, plan: Plan, sight: Sight, scale: gl.tensor, softcap: gl.tensor,
    SLOPED: gl.constexpr, FLOORED: gl.constexpr,
) -> tuple:  # fmt: skip
    """From the products of the block from `key` on: its scores, and the positive factor that they still lack.

    `FLOORED` says whether a row may have keys before the first that it sees.
    """
    # Bits 1 and 2 of a column depend on the thread. Moving them to the other side leaves constants.
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    fixed, shift = columns & ~6, key + (columns & 6)
    if SLOPED:
        ahead = fixed - (sight.position[:, None] - shift)
        scores = modify(scores, ahead, scale, softcap, sight.slopes[:, None])
        factor = 1.0
    elif softcap is not None:
        scores = gl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [scores * (scale / softcap)], gl.float32, is_pure=True, pack=1
        )
        factor = softcap * LOG2_E
    else:
        factor = scale * LOG2_E
    if (key + scores.shape[1] > plan.all_to) | (FLOORED & (key < plan.all_from)):
        seen = fixed <= sight.highest[:, None] - shift
        if FLOORED:
            seen &= fixed >= sight.lowest[:, None] - shift
        scores = gl.where(seen, scores, -float("inf"))
    return scores, factor


@gluon.jit
def weigh(
    scores: gl.tensor, key: gl.tensor, plan: Plan, sight: Sight, top: gl.tensor, total: gl.tensor, scale: gl.tensor,
    softcap: gl.tensor, SLOPED: gl.constexpr, FLOORED: gl.constexpr,
) -> tuple:  # fmt: skip
    """The weights of the block from `key` on, each row's new maximum and sum, and the factor for its old sums."""
    scores, factor = scores_of(scores, key, plan, sight, scale, softcap, SLOPED, FLOORED)
    largest = gl.max(scores, 1) * factor
    new_top = gl.where(largest > top + _SLACK, largest, top)
    weights = gl.exp2(gl.fma(scores, factor, -new_top[:, None]))
    decay = gl.exp2(top - new_top)
    # Each thread sums the columns that it holds; the threads of a row meet only when the tile ends.
    sums = gl.sum(weights.reshape([weights.shape[0], weights.shape[1] // SUMS, SUMS]), 1)
    sums = gl.convert_layout(sums, total.type.layout, assert_trivial=True)
    return weights, new_top, total * per_row(decay, total)[:, None] + sums, decay


@gluon.constexpr_function
def _rescale_code(count: int) -> str:
    """A thread's elements alternate in pairs between its two rows."""
    first, second = f"${2 * count}", f"${2 * count + 2}"
    products = " ".join(f"mul.f32 ${at}, ${at}, {second if at & 2 else first};" for at in range(count))
    return (
        f"{{ .reg .pred p; setp.neu.f32 p, {first}, 1.0; setp.neu.or.f32 p, {second}, 1.0, p;"
        f" vote.sync.any.pred p, p, -1; @!p bra.uni DONE; {products} DONE: }}"
    )


@gluon.constexpr_function
def _rescale_operands(count: int) -> str:
    return ",".join(["=f"] * count + [str(at) for at in range(count)] + ["f"] * count)


@gluon.jit
def rescale(acc: gl.tensor, decay: gl.tensor) -> gl.tensor:
    """`acc * decay[:, None]`. A warp whose factors are all 1, as `_SLACK` makes usual, skips the products."""
    COUNT: gl.constexpr = acc.shape[1] // 2
    operands = [acc, per_row(decay, acc)[:, None]]
    return gl.inline_asm_elementwise(
        _rescale_code(COUNT), _rescale_operands(COUNT), operands, gl.float32, is_pure=True, pack=COUNT
    )
