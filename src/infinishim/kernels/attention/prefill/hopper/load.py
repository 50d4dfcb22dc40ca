"""The loading warp group: it picks the tiles and brings their inputs to shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from infinishim.kernels.attention.common import cache_row, clamp
from infinishim.kernels.attention.prefill.hopper.blocks import RUN, copy, describe, load_block, run_layout
from infinishim.kernels.attention.prefill.hopper.shared import (
    ROWS,
    TEAMS,
    UNIT,
    Plan,
    Shared,
    copy_layout,
    places,
    team_rows,
    write_plan,
)
from infinishim.kernels.attention.prefill.schedule import TAKEN, parts_of, read_unit
from infinishim.kernels.attention.prefill.tiles import SEARCH_WIDTH, even_unit
from infinishim.kernels.early_launch import await_earlier_kernels, release_later_kernels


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
def load(
    shared: Shared, q: gl.tuple, k: gl.tuple, v: gl.tuple, offsets: gl.tuple, lengths: gl.tuple, paging: gl.tuple,
    windows: gl.tuple, most_units: gl.tensor, even_pieces: gl.tensor, scratch: gl.tensor, GROUP: gl.constexpr,
    KV_HEADS: gl.constexpr, PAGE: gl.constexpr, PACKED: gl.constexpr, D: gl.constexpr, DV: gl.constexpr,
    BULK: gl.constexpr, EARLY: gl.constexpr,
) -> None:  # fmt: skip
    """Feed the teams one tile after another, until the work runs out."""
    KEYS: gl.constexpr = shared.ring.shape[1]
    WIDTH: gl.constexpr = shared.ring.shape[2]
    GRAIN: gl.constexpr = KEYS if BULK else RUN
    lanes = gl.arange(0, SEARCH_WIDTH, gl.BlockedLayout([1], [32], [4], [0]))
    runs = gl.to_tensor(0) if BULK else gl.arange(0, KEYS // RUN, run_layout(KEYS, WIDTH)) * RUN
    # Describing writes to memory. That may overlap the planner, which has itself waited for all earlier kernels.
    if even_pieces != 0:
        await_earlier_kernels(EARLY)
    k_matrix = describe(shared, k) if BULK else None
    v_matrix = describe(shared, v) if BULK else None
    await_earlier_kernels(EARLY)
    release_later_kernels(EARLY)

    header, _first_units, _first_tokens, _sequences, units = parts_of(scratch, offsets[2])
    stage, phase, tile = 0, 0, 0
    taken = gl.program_id(0)
    while taken < most_units:
        if even_pieces == 0:
            unit = read_unit(header, units, taken)
        else:
            unit = even_unit(
                most_units - 1 - taken, even_pieces, lanes, *offsets, *lengths, *windows, GROUP, KV_HEADS, PACKED,
                TEAMS * ROWS, KEYS,
            )  # fmt: skip
        if unit[0]:
            # A tile that sees no key still gets one block, of zeros, so that all tiles take the same steps.
            blocks = gl.maximum((unit[2] - (unit[1] & -GRAIN) + KEYS - 1) // KEYS, 1)
            key = (unit[1] & -GRAIN) + (blocks - 1) * KEYS
            plan = Plan(blocks, key, *unit[1:])
            entries = _entries(plan, key + runs, paging, PAGE)
            _announce(shared, tile, plan)
            for team in range(TEAMS):
                at, real = places(plan, team_rows(plan, team, gl.SliceLayout(1, copy_layout(1, WIDTH))), q[1:], GROUP)
                copy(shared.q.index(team), q[0] + at.to(gl.int64) * UNIT, real, D)
            async_copy.mbarrier_arrive(shared.tile_full, increment_count=False)
            tile += 1

            # Values lag a block behind keys. A load returns only behind the copies before it, so pages are read
            # a block ahead.
            v_page = _pages(entries, paging)
            for block in range(blocks + 1):
                k_page = _pages(entries, paging)
                entries = _entries(plan, key - KEYS + runs, paging, PAGE)
                if block < blocks:
                    slot = _slots(plan, key + runs, paging, PAGE)
                    stage, phase = load_block(shared, stage, phase, plan, key, k_page, slot, k, k_matrix, D)
                if block > 0:
                    slot = _slots(plan, key + KEYS + runs, paging, PAGE)
                    stage, phase = load_block(shared, stage, phase, plan, key + KEYS, v_page, slot, v, v_matrix, DV)
                v_page, key = k_page, key - KEYS

        # A schedule ends at its first idle unit, while slots may be idle anywhere.
        if (most_units > gl.num_programs(0)) & (unit[0] | (even_pieces != 0)):
            taken = gl.num_programs(0) + gl.atomic_add(header + TAKEN, 1, sem="relaxed")
        else:
            taken = most_units

    _announce(shared, tile, ())
    async_copy.mbarrier_arrive(shared.tile_full, increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)
