"""Announce a tile to the teams, and bring its queries, keys and values to shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from infinishim.kernels.attention.common import cache_row, clamp
from infinishim.kernels.attention.hopper.blocks import copy, load_block, run_layout, run_of
from infinishim.kernels.attention.hopper.layouts import UNIT, copy_layout
from infinishim.kernels.attention.hopper.shared import Plan, Shared, places, team_rows, write_plan


@gluon.jit
def _announce(shared: Shared, tile: gl.tensor, fields: gl.tuple) -> None:
    """Publish a plan once the queries' buffers are free."""
    mbarrier.wait(shared.tile_free, ~tile & 1)
    write_plan(shared, tile, fields)
    mbarrier.arrive(shared.tile_full)


@gluon.jit
def _entries(plan: Plan, keys: gl.tensor, paging: gl.tuple, PAGE: gl.constexpr) -> gl.tensor:
    """Start reading the page of each of `keys`. Nothing waits for the answer until `_pages` is applied to it."""
    table, table_seq, table_step, batch_idx, batch_idx_step, pages = paging
    if table is None:
        entries = cache_row(plan.seq, batch_idx, batch_idx_step, pages)
    else:
        at, row = keys.to(gl.uint32), table + plan.seq.to(gl.int64) * table_seq
        entries = gl.load(row + (at // PAGE).to(gl.int64) * table_step, mask=at < plan.some_to, other=0)
    return entries


@gluon.jit
def _pages(entries: gl.tensor, paging: gl.tuple) -> gl.tensor:
    return clamp(entries.to(gl.int64), 0, paging[5] - 1).to(gl.int32)


@gluon.jit
def _slots(plan: Plan, keys: gl.tensor, paging: gl.tuple, PAGE: gl.constexpr) -> gl.tensor:
    return plan.origin + keys if paging[0] is None else keys.to(gl.uint32) % PAGE


@gluon.jit
def load_tile(
    shared: Shared, stage: gl.tensor, phase: gl.tensor, tile: gl.tensor, unit: gl.tuple, q: gl.tuple, k: gl.tuple,
    v: gl.tuple, k_matrix: gl.tensor, v_matrix: gl.tensor, paging: gl.tuple, GROUP: gl.constexpr,
    PAGE: gl.constexpr, D: gl.constexpr, DV: gl.constexpr, NEAR: gl.constexpr,
) -> tuple:  # fmt: skip
    """Announce a `unit` of `read_unit` as this program's `tile`-th, and load it. Returns the next stage and phase."""
    BULK: gl.constexpr = k_matrix is not None
    inlet = shared.inlet
    TEAMS: gl.constexpr = shared.q.shape[0]
    KEYS: gl.constexpr = inlet.blocks.shape[1]
    WIDTH: gl.constexpr = inlet.blocks.shape[2]
    RUN: gl.constexpr = run_of(KEYS, WIDTH, inlet.blocks.dtype)
    TOGETHER: gl.constexpr = shared.q.shape[2] // WIDTH  # elements of the cache in one of the ring
    GRAIN: gl.constexpr = KEYS if BULK else RUN
    layout: gl.constexpr = run_layout(KEYS, WIDTH, inlet.blocks.dtype, NEAR)
    runs = gl.to_tensor(0) if BULK else gl.arange(0, KEYS // RUN, layout) * RUN
    # A tile that sees no key still gets one block, of zeros, so that all tiles take the same steps.
    blocks = gl.maximum((unit[2] - (unit[1] & -GRAIN) + KEYS - 1) // KEYS, 1)
    key = (unit[1] & -GRAIN) + (blocks - 1) * KEYS
    plan = Plan(blocks, key, *unit[1:])
    entries = _entries(plan, key + runs, paging, PAGE)
    _announce(shared, tile, plan)
    column: gl.constexpr = gl.SliceLayout(1, copy_layout(1, shared.q.shape[2]))
    for team in range(TEAMS):
        at, real = places(plan, team_rows(plan, team, shared.q.shape[1], column), q[1:], GROUP)
        copy(shared.q.index(team), q[0] + at.to(gl.int64) * UNIT, real, D)
    async_copy.mbarrier_arrive(shared.tile_full, increment_count=False)

    # Values lag a block behind keys. A load returns only behind the copies before it, so pages are read
    # a block ahead.
    v_page = _pages(entries, paging)
    for block in range(blocks + 1):
        k_page = _pages(entries, paging)
        entries = _entries(plan, key - KEYS + runs, paging, PAGE)
        if block < blocks:
            slot = _slots(plan, key + runs, paging, PAGE)
            stage, phase = load_block(inlet, stage, phase, plan, key, k_page, slot, k, k_matrix, D // TOGETHER, NEAR)
        if block > 0:
            slot = _slots(plan, key + KEYS + runs, paging, PAGE)
            stage, phase = load_block(
                inlet, stage, phase, plan, key + KEYS, v_page, slot, v, v_matrix, DV // TOGETHER, NEAR
            )
        v_page, key = k_page, key - KEYS
    return stage, phase


@gluon.jit
def finish(shared: Shared, tile: gl.tensor) -> None:
    """Announce that no `tile`-th tile comes."""
    _announce(shared, tile, ())
    async_copy.mbarrier_arrive(shared.tile_full, increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)
