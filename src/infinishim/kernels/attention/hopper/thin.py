"""The computing warp group for thin tiles, of 8 or 16 rows, as in decode.

Its products are transposed, so that keys fill the tensor cores' 64 rows and little work is spent on padding. Blocks
pass through registers. The ring holds a cache of 8 bits as pairs of elements, which become float16 there.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from infinishim.kernels.attention.common import LOWEST, softmax_step
from infinishim.kernels.attention.hopper.layouts import block_layout, copy_layout, operand_layout, product_layout
from infinishim.kernels.attention.hopper.shared import Ring, Shared, advance, meet, read_plan, team_rows
from infinishim.kernels.attention.hopper.softmax import scores_of, sight_of
from infinishim.kernels.attention.hopper.store import store
from infinishim.kernels.coding import decoded_fours, decoded_pairs, float16_scale


@gluon.constexpr_function
def _pairs_layout(pairs: int, keys: int) -> gl.DistributedLinearLayout:
    """That of a left operand whose rows 8 apart, of which a thread holds both, are still one pair."""
    registers = [[0, step] for step in (1, 8, 16, 32, 64, 128) if step < keys]
    registers += [[step, 0] for step in (32, 64) if step < pairs]
    lanes = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[8, 0], [16, 0]], [], [pairs, keys])


@gluon.jit
def _take_queries(shared: Shared, parts: gl.shared_memory_descriptor, column: gl.constexpr) -> gl.tensor:
    """Move the queries to `parts`, free their buffer, and return the factor that their products lack.

    For a cache of 8 bits they are scaled to fit float16, and cut in two as `decoded_fours` cuts the keys.
    """
    HEIGHT: gl.constexpr = shared.q.shape[1]
    WIDTH: gl.constexpr = shared.q.shape[2]
    queries, unit = shared.q.index(0).load(copy_layout(1, WIDTH)), 1.0
    if parts.shape[0] == 1:
        parts.index(0).store(queries)
    else:
        units = float16_scale(gl.max(gl.abs(queries.to(gl.float32)), 1))
        fours = (queries.to(gl.float32) * (1 / units)[:, None]).to(gl.float16).reshape([HEIGHT, WIDTH // 4, 2, 2])
        first, second = gl.split(fours.permute([0, 1, 3, 2]))
        parts.index(0).store(first.reshape([HEIGHT, WIDTH // 2]))
        parts.index(1).store(second.reshape([HEIGHT, WIDTH // 2]))
        unit = gl.convert_layout(units, column)[:, None]
    fence_async_shared()
    meet()
    mbarrier.arrive(shared.tile_free)
    return unit


@gluon.jit
def _take_block(ring: Ring, stage: gl.tensor, phase: gl.tensor, HEIGHT: gl.constexpr, VALUES: gl.constexpr) -> tuple:
    """Read and free the block behind `stage`. Returns it, transposed if it holds `VALUES`, and its stage and phase."""
    stage, phase = advance(ring, stage, phase)
    mbarrier.wait(ring.full.index(stage), phase)
    buffer = ring.blocks.index(stage).permute([1, 0]) if VALUES else ring.blocks.index(stage)
    if VALUES and buffer.dtype == gl.uint16:
        block = buffer.load(_pairs_layout(buffer.shape[0], buffer.shape[1]))
    else:
        block = buffer.load(operand_layout(HEIGHT))
    meet()
    mbarrier.arrive(ring.free.index(stage))
    return block, stage, phase


@gluon.jit
def _start_scores(keys: gl.tensor, queries: gl.shared_memory_descriptor, CODE: gl.constexpr) -> gl.tensor:
    KEYS: gl.constexpr = keys.shape[0]
    PARTS: gl.constexpr = queries.shape[0]
    HEIGHT: gl.constexpr = queries.shape[1]
    parts = decoded_fours(keys, CODE) if keys.dtype == gl.uint16 else (keys,)
    scoring = gl.zeros([KEYS, HEIGHT], gl.float32, product_layout(HEIGHT))
    for at in gl.static_range(PARTS):
        scoring = warpgroup_mma(parts[at], queries.index(at).permute([1, 0]), scoring, use_acc=at > 0, is_async=True)
    return scoring


@gluon.jit
def _start_sums(
    values: gl.tensor, weights: gl.shared_memory_descriptor, acc: gl.tensor, CODE: gl.constexpr
) -> gl.tensor:
    """From pairs, each 16 rows of `acc` get eight even columns of the values and then the odd ones."""
    if values.dtype == gl.uint16:
        PAIRS: gl.constexpr = values.shape[0]
        KEYS: gl.constexpr = values.shape[1]
        even, odd = decoded_pairs(values, CODE)
        rows = gl.join(even, odd).reshape([PAIRS // 8, 8, KEYS, 2]).permute([0, 3, 1, 2]).reshape([2 * PAIRS, KEYS])
        values = gl.convert_layout(rows, operand_layout(weights.shape[0]), assert_trivial=True)
    return warpgroup_mma(values, weights.permute([1, 0]), acc, is_async=True)


@gluon.jit
def compute_thin(
    shared: Shared, out: gl.tuple, lse: gl.tuple, windows: gl.tuple, biases: gl.tuple, sinks: gl.tuple,
    scales: gl.tuple, softcap: gl.tensor, piece_rows: gl.tensor, GROUP: gl.constexpr, HEADS: gl.constexpr,
    DV: gl.constexpr, FLOORED: gl.constexpr, CODE: gl.constexpr,
) -> None:  # fmt: skip
    """Answer each tile that the loader announces. `CODE` is the type of the cache's elements."""
    ring = shared.ring
    KEYS: gl.constexpr = ring.blocks.shape[1]
    HEIGHT: gl.constexpr = shared.q.shape[1]
    WIDTH: gl.constexpr = shared.q.shape[2]
    PARTS: gl.constexpr = WIDTH // ring.blocks.shape[2]
    DTYPE: gl.constexpr = CODE if PARTS == 1 else gl.float16
    SLOPED: gl.constexpr = biases[0] is not None
    queries = gl.allocate_shared_memory(DTYPE, [PARTS, HEIGHT, WIDTH // PARTS], block_layout(DTYPE, WIDTH // PARTS))
    weights = gl.allocate_shared_memory(DTYPE, [2, HEIGHT, KEYS], block_layout(DTYPE, KEYS))
    no_totals = gl.zeros([KEYS, HEIGHT], gl.float32, product_layout(HEIGHT)).permute([1, 0])
    column: gl.constexpr = gl.SliceLayout(1, no_totals.type.layout)
    stage, phase, tile = ring.blocks.shape[0] - 1, 1, 0
    mbarrier.wait(shared.tile_full, 0)
    while read_plan(shared, tile).blocks > 0:
        plan = read_plan(shared, tile)
        scale, k_scale = scales[0], 1.0
        if PARTS > 1:
            k_scale = gl.load(scales[1] + plan.kv_head * scales[2])
            v_scale = gl.load(scales[3] + plan.kv_head * scales[4])
        sight = sight_of(plan, team_rows(plan, 0, HEIGHT, column), windows, biases, GROUP)
        unit = _take_queries(shared, queries, column) * k_scale

        keys, stage, phase = _take_block(ring, stage, phase, HEIGHT, False)
        products = warpgroup_mma_wait(0, [_start_scores(keys, queries, CODE)]).permute([1, 0]) * unit
        scores, factor = scores_of(products, plan.last_block, plan, sight, scale, softcap, SLOPED, FLOORED)
        pending, _, top, totals = softmax_step(scores, factor, gl.full([HEIGHT], LOWEST, gl.float32, column), no_totals)
        weights.index(0).store(pending.to(DTYPE))
        fence_async_shared()
        acc = gl.zeros([WIDTH, HEIGHT], gl.float32, product_layout(HEIGHT))
        for block in range(1, plan.blocks):
            keys, stage, phase = _take_block(ring, stage, phase, HEIGHT, False)
            scoring = _start_scores(keys, queries, CODE)
            values, stage, phase = _take_block(ring, stage, phase, HEIGHT, True)
            products = warpgroup_mma_wait(0, [scoring]).permute([1, 0]) * unit
            summing = _start_sums(values, weights.index(~block & 1), acc, CODE)
            key = plan.last_block - block * KEYS
            scores, factor = scores_of(products, key, plan, sight, scale, softcap, SLOPED, FLOORED)
            pending, decay, top, totals = softmax_step(scores, factor, top, totals)
            weights.index(block & 1).store(pending.to(DTYPE))
            acc = warpgroup_mma_wait(0, [summing])
            acc *= gl.convert_layout(decay.permute([1, 0]), acc.type.layout, assert_trivial=True)
            fence_async_shared()  # Ahead of the wait, this can crash the assembler.
        values, stage, phase = _take_block(ring, stage, phase, HEIGHT, True)
        acc = warpgroup_mma_wait(0, [_start_sums(values, weights.index(~plan.blocks & 1), acc, CODE)])

        if PARTS > 1:
            rows = (acc * v_scale).reshape([WIDTH // 16, 2, 8, HEIGHT]).permute([3, 0, 2, 1]).reshape([HEIGHT, WIDTH])
        else:
            rows = acc.permute([1, 0])
        store(rows, top, totals, plan, out, lse, sinks, (None, None), piece_rows, None, 0, GROUP, HEADS, DV, False)
        tile += 1
        mbarrier.wait(shared.tile_full, tile & 1)
