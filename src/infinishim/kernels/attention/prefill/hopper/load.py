"""The loading warp group: it picks the tiles and brings their inputs to shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from infinishim.kernels.attention.prefill.hopper.blocks import RUN, copy, describe, load_block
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
from infinishim.kernels.attention.prefill.schedule import TAKEN, parts_of, read_unit
from infinishim.kernels.attention.prefill.tiles import SEARCH_WIDTH, unit_in_slot
from infinishim.kernels.early_launch import await_earlier_kernels, release_later_kernels


@gluon.jit
def _announce(shared: Shared, tile: gl.tensor, fields: gl.tuple) -> gl.tensor:
    """Publish a plan once a set of query buffers is free, and return that set."""
    buffers, parity = query_set(shared, tile)
    mbarrier.wait(shared.tile_free.index(buffers), parity ^ 1)
    write_plan(shared, tile, fields)
    mbarrier.arrive(shared.tile_full.index(buffers))
    return buffers


@gluon.jit
def load(
    shared: Shared, q: gl.tuple, k: gl.tuple, v: gl.tuple, offsets: gl.tuple, lengths: gl.tuple, paging: gl.tuple,
    windows: gl.tuple, most_units: gl.tensor, has_plan: gl.tensor, scratch: gl.tensor, GROUP: gl.constexpr,
    KV_HEADS: gl.constexpr, PAGE: gl.constexpr, PACKED: gl.constexpr, D: gl.constexpr, DV: gl.constexpr,
    SPAN: gl.constexpr, EARLY: gl.constexpr, AHEAD: gl.constexpr,
) -> None:  # fmt: skip
    """Feed the teams one tile after another, until the work runs out. `SPAN` is the keys in a box, or 0."""
    KEYS: gl.constexpr = shared.ring.shape[1]
    TEAMS: gl.constexpr = shared.q.shape[0] // shared.tile_full.shape[0]
    GRAIN: gl.constexpr = SPAN if SPAN else RUN
    layout: gl.constexpr = gl.SliceLayout(1, copy_layout(1, shared.ring.shape[2]))
    # Describing writes to memory. That may overlap the planner, which has itself waited for all earlier kernels.
    if has_plan == 0:
        await_earlier_kernels(EARLY)
    k_matrix = describe(shared, k, SPAN) if SPAN else None
    v_matrix = describe(shared, v, SPAN) if SPAN else None
    await_earlier_kernels(EARLY)
    release_later_kernels(EARLY)

    header, _first_units, _first_tokens, _sequences, units = parts_of(scratch, offsets[2])
    if has_plan != 0:
        unit = read_unit(header, units, gl.program_id(0))
    else:
        lanes = gl.arange(0, SEARCH_WIDTH, gl.BlockedLayout([1], [32], [4], [0]))
        unit = unit_in_slot(gl.program_id(0), lanes, *offsets, *lengths, *windows, GROUP, KV_HEADS, PACKED, TEAMS * ROWS)
    stage, phase, tile = 0, 0, 0
    while unit[0]:
        # A tile that sees no key still gets one block, of zeros, so that all tiles take the same steps.
        lowest = unit[1] & -GRAIN
        blocks = gl.maximum((unit[2] - lowest + KEYS - 1) // KEYS, 1)
        plan = Plan(blocks, lowest + (blocks - 1) * KEYS, *unit[1:])
        buffers = _announce(shared, tile, plan)
        for team in range(TEAMS):
            at, real = places(plan, team_rows(plan, team, layout), q[1:], GROUP)
            copy(shared.q.index(buffers * TEAMS + team), q[0] + at.to(gl.int64) * UNIT, real, D)
        async_copy.mbarrier_arrive(shared.tile_full.index(buffers), increment_count=False)
        tile += 1

        taken = most_units + 0
        for block in range(blocks + 1):
            key = plan.last_block - block * KEYS
            if block < blocks:
                stage, phase = load_block(shared, stage, phase, plan, key, k, paging, k_matrix, PAGE, D)
            if block > 0:
                stage, phase = load_block(shared, stage, phase, plan, key + KEYS, v, paging, v_matrix, PAGE, DV)
            if AHEAD:
                if (block == gl.maximum(blocks - 2, 0)) & (most_units > gl.num_programs(0)):
                    taken = gl.num_programs(0) + gl.atomic_add(header + TAKEN, 1, sem="relaxed")
                    record = units + gl.minimum(taken, most_units - 1) * 16
                    gl.inline_asm_elementwise(
                        "prefetch.global.L1 [$1]; prefetch.global.L1 [$1+32]; // $0", "=r,l", [record], gl.int32, is_pure=False, pack=1
                    )

        if not AHEAD and most_units > gl.num_programs(0):
            taken = gl.num_programs(0) + gl.atomic_add(header + TAKEN, 1, sem="relaxed")
        if taken < most_units:
            unit = read_unit(header, units, taken)
        else:
            unit = (taken < most_units,) + unit[1:]  # noqa: RUF005

    async_copy.mbarrier_arrive(shared.tile_full.index(_announce(shared, tile, ())), increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)
