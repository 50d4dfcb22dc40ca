"""A computing warp group, or team.

Each step starts two products, the queries by one block's keys and the block before's weights by its values,
and takes the softmax of the first while the second runs. The other team fills the gaps that remain.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from infinishim.kernels.attention.common import LOWEST, softmax_end
from infinishim.kernels.attention.prefill.hopper.shared import (
    ROWS,
    UNIT,
    Plan,
    Shared,
    advance,
    copy_layout,
    places,
    read_plan,
    team_rows,
)
from infinishim.kernels.attention.prefill.hopper.softmax import SUMS, per_row, rescale, sight_of, weigh


@gluon.constexpr_function
def _product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.constexpr_function
def _operand_layout(columns: int) -> gl.DotOperandLayout:
    """That of the left operand, in registers, of a product with so many columns."""
    return gl.DotOperandLayout(0, _product_layout(columns), k_width=2)


@gluon.jit
def _start_scores(shared: Shared, stage: gl.tensor, queries: gl.tensor) -> gl.tensor:
    KEYS: gl.constexpr = shared.k.shape[1]
    unused = gl.zeros([ROWS, KEYS], gl.float32, _product_layout(KEYS))
    return warpgroup_mma(queries, shared.k.index(stage).permute([1, 0]), unused, use_acc=False, is_async=True)


@gluon.jit
def _as_operand(shared: Shared, weights: gl.tensor) -> gl.tensor:
    layout: gl.constexpr = _operand_layout(shared.v.shape[2])
    return gl.convert_layout(weights.to(shared.v.dtype), layout, assert_trivial=True)


@gluon.jit
def _store(
    acc: gl.tensor, top: gl.tensor, total: gl.tensor, plan: Plan, buffer: gl.shared_memory_descriptor, out: gl.tuple,
    lse: gl.tuple, TEAM: gl.constexpr, GROUP: gl.constexpr, DV: gl.constexpr,
) -> None:  # fmt: skip
    """Write a finished tile. It passes through `buffer`, so that each thread writes 16 bytes at a time."""
    layout: gl.constexpr = copy_layout(1, acc.shape[1])
    acc, log_sum = softmax_end(acc, per_row(top, acc), per_row(gl.sum(total, 1), acc))
    buffer.store(acc.to(buffer.dtype))
    offsets, real = places(plan, team_rows(plan, TEAM, gl.SliceLayout(1, layout)), out[1:], GROUP)
    columns = gl.arange(0, acc.shape[1], gl.SliceLayout(0, layout))[None, :]
    pointers = gl.multiple_of(out[0] + offsets.to(gl.int64)[:, None] * UNIT + columns, [16, 16])
    gl.store(pointers, buffer.load(layout), mask=real[:, None] & (columns < DV))
    if lse[0] is not None:
        offsets, real = places(plan, team_rows(plan, TEAM, gl.SliceLayout(1, acc.type.layout)), lse[1:], GROUP)
        gl.store(lse[0] + offsets, log_sum, mask=real)


@gluon.jit
def compute(
    TEAM: gl.constexpr, shared: Shared, out: gl.tuple, lse: gl.tuple, windows: gl.tuple, biases: gl.tuple,
    scale: gl.tensor, softcap: gl.tensor, GROUP: gl.constexpr, DV: gl.constexpr, FLOORED: gl.constexpr,
) -> None:  # fmt: skip
    """Answer one team's rows of each tile that the loader announces."""
    KEYS: gl.constexpr = shared.k.shape[1]
    WIDTH: gl.constexpr = shared.k.shape[2]
    SLOPED: gl.constexpr = biases[0] is not None
    column: gl.constexpr = gl.SliceLayout(1, _product_layout(KEYS))
    buffer = shared.q.index(TEAM)
    acc = gl.zeros([ROWS, WIDTH], gl.float32, _product_layout(WIDTH))
    pending = gl.zeros([ROWS, KEYS], buffer.dtype, _operand_layout(WIDTH))
    no_top = gl.full([ROWS], LOWEST, gl.float32, column)
    no_total = gl.zeros([ROWS, SUMS], gl.float32, _product_layout(SUMS))
    top, total = no_top, no_total

    # `stage` holds the values for the `pending` weights.
    stage, phase, tile, blocks = shared.k.shape[0] - 1, 1, 0, 1
    while blocks > 0:
        # The step that ends a tile also begins the next. Before the first tile it multiplies stale values, and
        # behind the last stale keys; neither result is used.
        summing = warpgroup_mma(pending, shared.v.index(stage), acc, use_acc=blocks > 1, is_async=True)
        mbarrier.wait(shared.tile_full, tile & 1)
        plan = read_plan(shared, tile)
        blocks, key = plan.blocks, plan.last_block
        queries = buffer.load(_operand_layout(KEYS))
        sight = sight_of(plan, team_rows(plan, TEAM, column), windows, biases, GROUP)
        spent = stage
        stage, phase = advance(shared, stage, phase)
        mbarrier.wait(shared.block_full.index(stage), phase, pred=blocks > 0)
        scoring = _start_scores(shared, stage, queries)
        acc = warpgroup_mma_wait(1, [summing])
        if tile > 0:
            mbarrier.arrive(shared.block_free.index(spent))
            _store(acc, top, total, read_plan(shared, tile - 1), buffer, out, lse, TEAM, GROUP, DV)
        mbarrier.arrive(shared.tile_free)
        tile += 1
        scores = warpgroup_mma_wait(0, [scoring])
        if blocks > 0:
            weights, top, total, _ = weigh(scores, key, plan, sight, no_top, no_total, scale, softcap, SLOPED, FLOORED)
            pending = _as_operand(shared, weights)
        coming, coming_phase = advance(shared, stage, phase)
        mbarrier.wait(shared.block_full.index(coming), coming_phase, pred=blocks > 1)

        for block in range(1, blocks):
            spent, stage, phase = stage, coming, coming_phase
            key -= KEYS
            scoring = _start_scores(shared, stage, queries)
            summing = warpgroup_mma(pending, shared.v.index(spent), acc, use_acc=block > 1, is_async=True)
            if block + 1 < blocks:
                coming, coming_phase = advance(shared, stage, phase)
            scores = warpgroup_mma_wait(1, [scoring])
            weights, top, total, decay = weigh(scores, key, plan, sight, top, total, scale, softcap, SLOPED, FLOORED)
            # This wait compiles to a loop, which stops the assembler from hoisting the next one above the
            # softmax. In a tile's last step it is for the current block, and passes at once.
            mbarrier.wait(shared.block_full.index(coming), coming_phase)
            acc = warpgroup_mma_wait(0, [summing])
            mbarrier.arrive(shared.block_free.index(spent))
            pending = _as_operand(shared, weights)
            acc = rescale(acc, decay)
