"""The loading warp group: it picks the tiles and copies their inputs to shared memory.

The copies are `cp.async`, not TMA. They need no descriptor from the host, cost the same for small pages as
for large ones, and fill unused slots with zeros, so that no NaN in the cache reaches a product.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from infinishim.kernels.attention.common import cache_row, key_range, page_of
from infinishim.kernels.attention.prefill.hopper.shared import (
    ROWS,
    TEAMS,
    THREADS,
    UNIT,
    Plan,
    Shared,
    advance,
    copy_layout,
    places,
    team_rows,
    write_plan,
)
from infinishim.kernels.attention.prefill.tiles import SEARCH_WIDTH, find_sequence, find_tile, tile_keys

RUN = gl.constexpr(8)
"""Consecutive keys that a thread copies from each block. They must lie in one page."""


@gluon.constexpr_function
def _run_layout(width: int) -> gl.SliceLayout:
    """One element for each run of `copy_layout(RUN, width)`, held by the threads that copy that run."""
    across = width // UNIT.value
    shape = [THREADS.value // across, RUN.value]
    steps = [1, 2, 4, 8]
    same_run = [[0, 0] for step in steps if step < across]
    next_run = [[step, 0] for step in steps if step < shape[0]]
    next_key = [[0, step] for step in steps if step < shape[1]]
    return gl.SliceLayout(1, gl.DistributedLinearLayout(next_key, same_run + next_run[:-2], next_run[-2:], [], shape))


@gluon.jit
def _copy(buffer: gl.shared_memory_descriptor, rows: gl.tensor, wanted: gl.tensor, SIZE: gl.constexpr) -> None:
    """Start copying `SIZE` elements behind each pointer. The rest, and rows not `wanted`, become zeros."""
    columns = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, rows.type.layout.parent))[None, :]
    mask = None
    if wanted is not None:
        mask = wanted[:, None] & (columns < SIZE)
    elif buffer.shape[1] > SIZE:
        mask = columns < SIZE
    async_copy.async_copy_global_to_shared(buffer, rows[:, None] + columns, mask)


@gluon.jit
def _announce(shared: Shared, tile: gl.tensor, fields: gl.tuple) -> None:
    """Wait until the teams are done with the queries' buffers, and post a plan."""
    mbarrier.wait(shared.tile_free, ~tile & 1)
    write_plan(shared, tile, fields)
    mbarrier.arrive(shared.tile_full)


@gluon.jit
def _load_queries(shared: Shared, plan: Plan, source: gl.tuple, GROUP: gl.constexpr, D: gl.constexpr) -> None:
    layout: gl.constexpr = gl.SliceLayout(1, copy_layout(1, shared.q.shape[2]))
    for team in range(TEAMS):
        offsets, real = places(plan, team_rows(plan, team, layout), source[1:], GROUP)
        _copy(shared.q.index(team), source[0] + offsets.to(gl.int64) * UNIT, real, D)


@gluon.jit
def _block_rows(source: gl.tuple, page: gl.tensor, slot: gl.tensor, head: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """A pointer to each key of a block of K or V, from the page and slot at which each run begins."""
    base, page_stride, slot_stride, head_stride = source
    begin = page * page_stride + slot.to(gl.int64) * slot_stride + head.to(gl.int64) * head_stride
    within = gl.arange(0, RUN, gl.SliceLayout(0, slot.type.layout.parent)).to(gl.int64)
    offsets = (begin[:, None] + within[None, :] * slot_stride).reshape([slot.shape[0] * RUN])
    return base + gl.convert_layout(offsets, LAYOUT, assert_trivial=True) * UNIT


@gluon.jit
def _load_block(
    shared: Shared, stage: gl.tensor, plan: Plan, key: gl.tensor, page: gl.tensor, slot: gl.tensor, k: gl.tuple,
    v: gl.tuple, D: gl.constexpr, DV: gl.constexpr,
) -> None:  # fmt: skip
    """Copy the keys and values from `key` on."""
    KEYS: gl.constexpr = shared.k.shape[1]
    layout: gl.constexpr = gl.SliceLayout(1, copy_layout(RUN, shared.k.shape[2]))
    k_rows = _block_rows(k, page, slot, plan.kv_head, layout)
    v_rows = _block_rows(v, page, slot, plan.kv_head, layout)
    if (key >= plan.some_from) & (key + KEYS <= plan.some_to):
        _copy(shared.k.index(stage), k_rows, None, D)
        _copy(shared.v.index(stage), v_rows, None, DV)
    else:
        keys = key + gl.arange(0, KEYS, layout)
        held = (keys >= plan.some_from) & (keys < plan.some_to)
        _copy(shared.k.index(stage), k_rows, held, D)
        _copy(shared.v.index(stage), v_rows, held, DV)


@gluon.jit
def load(
    shared: Shared, q: gl.tuple, k: gl.tuple, v: gl.tuple, offsets: gl.tuple, lengths: gl.tuple, paging: gl.tuple,
    batch_idx: gl.tuple, pages: gl.tensor, windows: gl.tuple, work_count: gl.tensor, skip_short: gl.tensor,
    counter: gl.tensor, GROUP: gl.constexpr, KV_HEADS: gl.constexpr, PAGE: gl.constexpr, PACKED: gl.constexpr,
    D: gl.constexpr, DV: gl.constexpr, CACHED_KEYS: gl.constexpr,
) -> None:  # fmt: skip
    """Feed the teams one tile after another, until the work runs out."""
    KEYS: gl.constexpr = shared.k.shape[1]
    BLOCK_M: gl.constexpr = TEAMS * ROWS
    table, table_seq, table_step = paging
    lanes = gl.arange(0, SEARCH_WIDTH, gl.BlockedLayout([1], [32], [4], [0]))
    runs = gl.arange(0, KEYS // RUN, _run_layout(shared.k.shape[2])) * RUN

    stage, phase, tile = 0, 0, 0
    taken = gl.program_id(0)
    while taken < work_count:
        work = work_count - 1 - taken
        seq, start, count, slots, rank = find_sequence(work, lanes, *offsets, GROUP, KV_HEADS, BLOCK_M)
        origin, first, end = key_range(seq, *lengths, PACKED)
        busy, kv_head, row = find_tile(rank, slots, count, end, skip_short, GROUP, KV_HEADS, CACHED_KEYS, BLOCK_M)
        if busy:
            some_from, some_to, all_from, all_to = tile_keys(row, count, first, end, *windows, GROUP, BLOCK_M)
            # A tile that sees no key still gets one block, of zeros, so that all tiles take the same steps.
            blocks = gl.maximum(gl.cdiv(some_to - (some_from & -RUN), KEYS), 1)
            key = (some_from & -RUN) + (blocks - 1) * KEYS
            plan = Plan(blocks, key, some_from, some_to, all_from, all_to, end - count, seq, start, count, kv_head, row)
            _announce(shared, tile, plan)
            _load_queries(shared, plan, q, GROUP, D)
            async_copy.mbarrier_arrive(shared.tile_full, increment_count=False)
            tile += 1

            for _ in range(blocks):
                if table is None:
                    page, slot = cache_row(seq, *batch_idx, pages), origin + key + runs
                else:
                    at = (key + runs).to(gl.uint32)
                    page = page_of(table + seq.to(gl.int64) * table_seq, table_step, at, at < some_to, pages, PAGE)
                    slot = at % PAGE
                mbarrier.wait(shared.block_free.index(stage), phase ^ 1)
                _load_block(shared, stage, plan, key, page, slot, k, v, D, DV)
                async_copy.mbarrier_arrive(shared.block_full.index(stage), increment_count=False)
                stage, phase = advance(shared, stage, phase)
                key -= KEYS

        if work_count > gl.num_programs(0):
            taken = gl.num_programs(0) + gl.atomic_add(counter.to(gl.pointer_type(gl.int32)), 1, sem="relaxed")
        else:
            taken = work_count

    _announce(shared, tile, ())
    async_copy.mbarrier_arrive(shared.tile_full, increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)
