"""A computing warp group, or team.

Each step starts two products, the queries by one block's keys and the block before's weights by its values,
and takes the softmax of the first while the second runs. The other teams fill the gaps that remain.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from infinishim.kernels.attention.common import LOWEST
from infinishim.kernels.attention.hopper.layouts import ROWS, operand_layout, product_layout
from infinishim.kernels.attention.hopper.shared import Shared, advance, meet, read_plan, team_rows
from infinishim.kernels.attention.hopper.softmax import SUMS, rescale, sight_of, weigh
from infinishim.kernels.attention.hopper.store import store

_DRIFTING_KEYS = gl.constexpr(2048)
"""Over this many keys, a tile that runs faster than its neighbour gets further ahead than the L2 cache reaches."""


@gluon.constexpr_function
def _turn_code(verb: str, team: int) -> str:
    """Triton numbers its own barriers from 0, one for each warp group and two more."""
    return f"bar.{verb} {8 + team}, 256; // $0"


@gluon.jit
def _turn(TURNS: gl.constexpr, VERB: gl.constexpr, TEAM: gl.constexpr) -> None:
    """Wait for a team's turn at the tensor cores ("sync"), or give it that turn ("arrive"). `TURNS` teams do so."""
    if TURNS > 1:
        gl.inline_asm_elementwise(_turn_code(VERB, TEAM % TURNS), "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _start_scores(shared: Shared, stage: gl.tensor, queries: gl.tensor) -> gl.tensor:
    KEYS: gl.constexpr = shared.ring.blocks.shape[1]
    unused = gl.zeros([ROWS, KEYS], gl.float32, product_layout(KEYS))
    return warpgroup_mma(queries, shared.ring.blocks.index(stage).permute([1, 0]), unused, use_acc=False, is_async=True)


@gluon.jit
def _as_operand(shared: Shared, weights: gl.tensor) -> gl.tensor:
    layout: gl.constexpr = operand_layout(shared.ring.blocks.shape[2])
    return gl.convert_layout(weights.to(shared.q.dtype), layout, assert_trivial=True)


@gluon.jit
def _await_step(shared: Shared, stage: gl.tensor, phase: gl.tensor, steps: gl.tensor, BOTH: gl.constexpr) -> None:
    """Wait for the block at `stage`, with which the first of a tile's remaining `steps` begins, or for `BOTH` of its.

    The last step has one block. Copies by rows land in order, so the wait for the second covers the first.
    """
    if BOTH:  # noqa: SIM102
        if steps > 1:
            stage, phase = advance(shared.ring, stage, phase)
    mbarrier.wait(shared.ring.full.index(stage), phase)


@gluon.jit
def _rest(
    shared: Shared, stage: gl.tensor, phase: gl.tensor, blocks: gl.tensor, TEAM: gl.constexpr, HELD: gl.constexpr
) -> tuple:
    """The steps behind the first, for a team that has no rows: it passes on its turns and frees the blocks."""
    TURNS: gl.constexpr = shared.q.shape[0]
    if not HELD:
        mbarrier.arrive(shared.tile_free, pred=blocks > 1)
    for _ in range(1, blocks):
        _turn(TURNS, "sync", TEAM)
        _turn(TURNS, "arrive", TEAM + 1)
        for _ in gl.static_range(2):
            meet()
            mbarrier.arrive(shared.ring.free.index(stage))
            stage, phase = advance(shared.ring, stage, phase)
            mbarrier.wait(shared.ring.full.index(stage), phase)
    return stage, phase


@gluon.jit
def compute(
    TEAM: gl.constexpr, shared: Shared, out: gl.tuple, lse: gl.tuple, windows: gl.tuple, biases: gl.tuple,
    sinks: gl.tuple, scales: gl.tuple, softcap: gl.tensor, piece_rows: gl.tensor, GROUP: gl.constexpr,
    HEADS: gl.constexpr, DV: gl.constexpr, FLOORED: gl.constexpr, HELD: gl.constexpr, STAGED: gl.constexpr,
    LEAN: gl.constexpr,
) -> None:  # fmt: skip
    """Answer one team's rows of each tile that the loader announces.

    Queries that are `HELD` stay in registers. Their buffer is then free for `STAGED` results to pass through.
    A `LEAN` team writes no pieces, takes no turns, never rests, and meets the loader once in a step.
    """
    KEYS: gl.constexpr = shared.ring.blocks.shape[1]
    WIDTH: gl.constexpr = shared.ring.blocks.shape[2]
    SLOPED: gl.constexpr = biases[0] is not None
    TURNS: gl.constexpr = 0 if LEAN else shared.q.shape[0]
    buffer = shared.q.index(TEAM)
    column: gl.constexpr = gl.SliceLayout(1, product_layout(KEYS))
    acc = gl.zeros([ROWS, WIDTH], gl.float32, product_layout(WIDTH))
    pending = gl.zeros([ROWS, KEYS], shared.q.dtype, operand_layout(WIDTH))
    no_top = gl.full([ROWS], LOWEST, gl.float32, column)
    no_total = gl.zeros([ROWS, SUMS], gl.float32, product_layout(SUMS))
    top, total = no_top, no_total
    if TURNS == TEAM + 1:
        _turn(TURNS, "arrive", 0)

    # Between steps, `stage` is the next block to use, and it is full.
    stage, phase, tile, blocks = shared.ring.blocks.shape[0] - 1, 1, 0, 1
    while blocks > 0:
        # The step that ends a tile also begins the next. Before the first tile it multiplies stale values, and
        # behind the last stale keys; neither result is used.
        values = stage
        keys, phase = advance(shared.ring, values, phase)
        _turn(TURNS, "sync", TEAM)
        summing = warpgroup_mma(pending, shared.ring.blocks.index(values), acc, use_acc=blocks > 1, is_async=True)
        mbarrier.wait(shared.tile_full, tile & 1)
        plan = read_plan(shared, tile)
        blocks, key = plan.blocks, plan.last_block
        queries = buffer.load(operand_layout(KEYS)) if HELD else buffer
        mbarrier.wait(shared.ring.full.index(keys), phase, pred=blocks > 0)
        scoring = _start_scores(shared, keys, queries)
        _turn(TURNS, "arrive", TEAM + 1)
        acc = warpgroup_mma_wait(1, [summing])
        if tile > 0:
            mbarrier.arrive(shared.ring.free.index(values))
            store(
                acc, top, total, read_plan(shared, tile - 1), out, lse, sinks, scales[3:], piece_rows,
                buffer if STAGED else None, TEAM, GROUP, HEADS, DV, LEAN,
            )  # fmt: skip
        sight = sight_of(plan, team_rows(plan, TEAM, ROWS, column), windows, biases, GROUP)
        scale = scales[0]
        if scales[1] is not None:
            scale *= gl.load(scales[1] + plan.kv_head * scales[2])
        tile += 1
        if HELD:
            mbarrier.arrive(shared.tile_free)
        scores = warpgroup_mma_wait(0, [scoring])
        mbarrier.arrive(shared.ring.free.index(keys))
        if not HELD:
            mbarrier.arrive(shared.tile_free, pred=blocks == 1)
        if not LEAN:
            # Setting these tells the compiler that their registers are free while a piece is written.
            acc, pending, top, total = gl.zeros_like(acc), gl.zeros_like(pending), no_top, no_total
        if blocks > 0:
            weights, top, total, _ = weigh(scores, key, plan, sight, no_top, no_total, scale, softcap, SLOPED, FLOORED)
            pending = _as_operand(shared, weights)
        stage, phase = advance(shared.ring, keys, phase)
        if not LEAN:
            mbarrier.wait(shared.ring.full.index(stage), phase, pred=blocks > 0)
        elif blocks > 0:
            _await_step(shared, stage, phase, blocks, LEAN)

        steps = blocks
        if TEAM > 0 and not LEAN:
            # A sequence of two tiles is bound by memory unless they keep pace, and so share what they read.
            keeps_pace = (plan.row == TURNS * ROWS) & (blocks * KEYS >= _DRIFTING_KEYS)
            if (plan.row + TEAM * ROWS >= plan.queries * GROUP) & ~keeps_pace:
                stage, phase = _rest(shared, stage, phase, blocks, TEAM, HELD)
                steps = 1
        for block in range(1, steps):
            keys = stage
            values, phase = advance(shared.ring, keys, phase)
            key -= KEYS
            _turn(TURNS, "sync", TEAM)
            scoring = _start_scores(shared, keys, queries)
            if not LEAN:
                mbarrier.wait(shared.ring.full.index(values), phase)
            summing = warpgroup_mma(pending, shared.ring.blocks.index(values), acc, use_acc=block > 1, is_async=True)
            _turn(TURNS, "arrive", TEAM + 1)
            stage, phase = advance(shared.ring, values, phase)
            scores = warpgroup_mma_wait(1, [scoring])
            if not LEAN:
                mbarrier.arrive(shared.ring.free.index(keys))
            if not HELD:
                mbarrier.arrive(shared.tile_free, pred=block + 1 == blocks)
            weights, top, total, decay = weigh(scores, key, plan, sight, top, total, scale, softcap, SLOPED, FLOORED)
            # This wait compiles to a loop, which stops the assembler from hoisting the next one above the softmax.
            _await_step(shared, stage, phase, blocks - block, LEAN)
            acc = warpgroup_mma_wait(0, [summing])
            if LEAN:
                mbarrier.arrive(shared.ring.free.index(keys))
            mbarrier.arrive(shared.ring.free.index(values))
            pending = _as_operand(shared, weights)
            acc = rescale(acc, decay)
    if TEAM == 0:
        _turn(TURNS, "sync", 0)
