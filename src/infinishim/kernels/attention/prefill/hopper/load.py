"""The loading warp group: it picks the tiles and brings their inputs to shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from infinishim.kernels.attention.common import cache_row, key_range, page_of
from infinishim.kernels.attention.prefill.hopper.blocks import RUN, copy, describe, load_block, run_layout
from infinishim.kernels.attention.prefill.hopper.shared import (
    ROWS,
    UNIT,
    Plan,
    Shared,
    copy_layout,
    places,
    query_set,
    team_rows,
    write_plan,
)
from infinishim.kernels.attention.prefill.schedule import SEARCH_WIDTH, TAKEN, UNITS, look_up, parts_of
from infinishim.kernels.attention.prefill.tiles import find_sequence, find_tile, tile_keys


@gluon.jit
def _announce(shared: Shared, tile: gl.tensor, fields: gl.tuple) -> gl.tensor:
    """Publish a plan once a set of query buffers is free, and return that set."""
    buffers, parity = query_set(shared, tile)
    mbarrier.wait(shared.tile_free.index(buffers), parity ^ 1)
    write_plan(shared, tile, fields)
    mbarrier.arrive(shared.tile_full.index(buffers))
    return buffers


@gluon.jit
def _locate(
    plan: Plan, keys: gl.tensor, origin: gl.tensor, paging: gl.tuple, batch_idx: gl.tuple, pages: gl.tensor,
    PAGE: gl.constexpr,
) -> tuple:  # fmt: skip
    """The page and the slot of each of `keys`."""
    table, table_seq, table_step = paging
    if table is None:
        page, slot = cache_row(plan.seq, *batch_idx, pages), origin + keys
    else:
        at = keys.to(gl.uint32)
        page = page_of(table + plan.seq.to(gl.int64) * table_seq, table_step, at, at < plan.some_to, pages, PAGE)
        slot = at % PAGE
    return page.to(gl.int32), slot


@gluon.jit
def load(
    shared: Shared, q: gl.tuple, k: gl.tuple, v: gl.tuple, offsets: gl.tuple, lengths: gl.tuple, paging: gl.tuple,
    batch_idx: gl.tuple, pages: gl.tensor, windows: gl.tuple, slots: gl.tensor, has_plan: gl.tensor,
    scratch: gl.tensor, GROUP: gl.constexpr, KV_HEADS: gl.constexpr, PAGE: gl.constexpr, PACKED: gl.constexpr,
    D: gl.constexpr, DV: gl.constexpr, CACHED_KEYS: gl.constexpr, BULK: gl.constexpr,
) -> None:  # fmt: skip
    """Feed the teams one tile after another, until the work runs out."""
    KEYS: gl.constexpr = shared.ring.shape[1]
    WIDTH: gl.constexpr = shared.ring.shape[2]
    TEAMS: gl.constexpr = shared.q.shape[0] // shared.tile_full.shape[0]
    BLOCK_M: gl.constexpr = TEAMS * ROWS
    GRAIN: gl.constexpr = KEYS if BULK else RUN
    lanes = gl.arange(0, SEARCH_WIDTH, gl.BlockedLayout([1], [32], [4], [0]))
    runs = gl.to_tensor(0) if BULK else gl.arange(0, KEYS // RUN, run_layout(KEYS, WIDTH)) * RUN
    k_matrix = describe(shared, k) if BULK else None
    v_matrix = describe(shared, v) if BULK else None
    batch = offsets[2]
    header, first_units, _first_tokens, records, _rows = parts_of(scratch, batch)
    units = gl.load(header + UNITS, mask=has_plan != 0, other=slots)

    stage, phase, tile = 0, 0, 0
    unit = gl.program_id(0)
    while unit < units:
        if has_plan != 0:
            rank, seq, pieces, stored, start, count, origin, first, end = look_up(
                first_units, records, batch, unit, lanes
            )
        else:
            seq, start, count, rank = find_sequence(slots - 1 - unit, lanes, *offsets, GROUP, KV_HEADS, BLOCK_M)
            origin, first, end = key_range(seq, *lengths, PACKED)
            pieces, stored = unit * 0 + 1, unit * 0
        busy, kv_head, row, piece = find_tile(rank, count, end, pieces, GROUP, KV_HEADS, CACHED_KEYS, BLOCK_M)
        if busy:
            some_from, some_to, all_from, all_to = tile_keys(
                row, count, first, end, *windows, piece, pieces, GROUP, BLOCK_M, KEYS
            )
            # A tile that sees no key still gets one block, of zeros, so that all tiles take the same steps.
            blocks = gl.maximum(gl.cdiv(some_to - (some_from & -GRAIN), KEYS), 1)
            key = (some_from & -GRAIN) + (blocks - 1) * KEYS
            plan = Plan(
                blocks, key, some_from, some_to, all_from, all_to, end - count, seq, start, count, kv_head, row, piece,
                gl.where(pieces > 1, stored + piece * count, -1),
            )  # fmt: skip
            page, slot = _locate(plan, key + runs, origin, paging, batch_idx, pages, PAGE)
            buffers = _announce(shared, tile, plan)
            for team in range(TEAMS):
                at, real = places(plan, team_rows(plan, team, gl.SliceLayout(1, copy_layout(1, WIDTH))), q[1:], GROUP)
                copy(shared.q.index(buffers * TEAMS + team), q[0] + at.to(gl.int64) * UNIT, real, D)
            async_copy.mbarrier_arrive(shared.tile_full.index(buffers), increment_count=False)
            tile += 1

            # Values lag a block behind keys. Pages are looked up a block ahead.
            v_page, v_slot = page * 0, slot * 0  # as mere aliases, Triton would not carry them through the loop
            for block in range(blocks + 1):
                next_page, next_slot = _locate(plan, key - KEYS + runs, origin, paging, batch_idx, pages, PAGE)
                if block < blocks:
                    stage, phase = load_block(shared, stage, phase, plan, key, page, slot, k, k_matrix, D)
                if block > 0:
                    stage, phase = load_block(shared, stage, phase, plan, key + KEYS, v_page, v_slot, v, v_matrix, DV)
                v_page, v_slot, page, slot, key = page, slot, next_page, next_slot, key - KEYS

        if units > gl.num_programs(0):
            unit = gl.num_programs(0) + gl.atomic_add(header + TAKEN, 1, sem="relaxed")
        else:
            unit = units

    async_copy.mbarrier_arrive(shared.tile_full.index(_announce(shared, tile, ())), increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)
