"""The loading warp group: it picks the tiles, from a schedule, from the lengths or along decode's line."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from infinishim.kernels.attention.hopper.blocks import describe
from infinishim.kernels.attention.hopper.feed import finish, load_tile
from infinishim.kernels.attention.hopper.layouts import ROWS
from infinishim.kernels.attention.hopper.line import load_stretch
from infinishim.kernels.attention.hopper.shared import Shared
from infinishim.kernels.attention.prefill.schedule import PLANNED, TAKEN, WHOLE, parts_of, read_unit
from infinishim.kernels.attention.prefill.tiles import SEARCH_WIDTH, whole_unit
from infinishim.kernels.attention.prefill.wave import wave_unit
from infinishim.kernels.early_launch import await_earlier_kernels, release_later_kernels


@gluon.jit
def load(
    shared: Shared, q: gl.tuple, k: gl.tuple, v: gl.tuple, offsets: gl.tuple, lengths: gl.tuple, paging: gl.tuple,
    windows: gl.tuple, line: gl.tuple, most_units: gl.tensor, way: gl.tensor, leads: gl.tensor, scratch: gl.tensor,
    GROUP: gl.constexpr, KV_HEADS: gl.constexpr, PAGE: gl.constexpr, PACKED: gl.constexpr, D: gl.constexpr,
    DV: gl.constexpr, NEAR: gl.constexpr, BULK: gl.constexpr, LEAN: gl.constexpr, EARLY: gl.constexpr,
) -> None:  # fmt: skip
    """Feed the teams one tile after another, until the work runs out."""
    lanes = gl.arange(0, SEARCH_WIDTH, gl.BlockedLayout([1], [32], [4], [0]))
    # Describing writes to memory. That may overlap the planner, which has itself waited for all earlier kernels.
    if (way != PLANNED) | (most_units == 0):
        await_earlier_kernels(EARLY)
    k_matrix = describe(shared.inlet, k) if BULK else None
    v_matrix = describe(shared.inlet, v) if BULK else None
    await_earlier_kernels(EARLY)
    release_later_kernels(EARLY)

    if shared.q.shape[1] < ROWS:
        most_units = 0  # Thin tiles come only from the line.
    header, _first_units, _first_tokens, _sequences, units = parts_of(scratch, offsets[2])
    stage, phase, tile = 0, 0, 0
    taken = gl.program_id(0)
    while taken < most_units:
        if way == PLANNED:
            unit = read_unit(header, units, taken)
        elif LEAN or way == WHOLE:
            unit = whole_unit(
                taken, most_units, leads, lanes, *offsets, *lengths, *windows, GROUP, KV_HEADS, PACKED,
                shared.q.shape[0] * ROWS,
            )  # fmt: skip
        else:
            unit = wave_unit(
                units, taken, most_units, lanes, *offsets, *lengths, *windows, GROUP, KV_HEADS, PACKED,
                shared.q.shape[0] * ROWS, shared.ring.blocks.shape[1],
            )  # fmt: skip
        if unit[0]:
            stage, phase = load_tile(
                shared, stage, phase, tile, unit, q, k, v, k_matrix, v_matrix, paging, GROUP, PAGE, D, DV, NEAR
            )
            tile += 1

        # A schedule ends at its first idle unit, while slots may be idle anywhere.
        if (most_units > gl.num_programs(0)) & (unit[0] | (way != PLANNED)):
            taken = gl.num_programs(0) + gl.atomic_add(header + TAKEN, 1, sem="relaxed")
        else:
            taken = most_units

    if line[0] is not None:  # noqa: SIM102
        if line[0] > 0:
            tile = load_stretch(
                shared, q, k, v, k_matrix, v_matrix, offsets, lengths, paging, windows, line, scratch, GROUP, KV_HEADS,
                PAGE, PACKED, D, DV, NEAR,
            )  # fmt: skip
    finish(shared, tile)
