"""Copy blocks of K and V into shared memory.

`cp.async` costs the same for small pages as for large ones, and fills unused slots with zeros, so that no NaN
in the cache reaches a product. Whole blocks within one page may go by the tensor memory accelerator instead.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from infinishim.kernels.attention.hopper.layouts import THREADS, copy_layout
from infinishim.kernels.attention.hopper.shared import Plan, Ring, advance

# Triton 3.9 renames both.
_start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
_start_bulk_copy = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


@gluon.constexpr_function
def unit_of(dtype: gl.dtype) -> int:
    """Elements in 16 bytes."""
    return 128 // dtype.primitive_bitwidth


@gluon.constexpr_function
def run_of(keys: int, width: int, dtype: gl.dtype) -> int:
    """Consecutive keys for which a thread reads one page. They must lie in one page."""
    return min(8, keys * width // unit_of(dtype) // THREADS.value)


@gluon.constexpr_function
def _row_steps(keys: int, width: int, dtype: gl.dtype, near: int) -> tuple[list[int], list[int], list[int]]:
    """How far a row of a block moves with each bit of a thread's registers, its lane and its warp.

    The lowest bits of a lane move along the row instead.
    """
    run, powers = run_of(keys, width, dtype), [2**bit for bit in range(8)]
    spread = [0 for step in powers if step < width // unit_of(dtype)]
    spread += [step for step in powers if step < near or run <= step < keys]
    return [step for step in powers if near <= step < run] + spread[7:], spread[:5], spread[5:7]


@gluon.constexpr_function
def run_layout(keys: int, width: int, dtype: gl.dtype, near: int) -> gl.SliceLayout:
    """One element for each run of a block, held by the threads that copy that run."""
    run = run_of(keys, width, dtype)
    bases = [[list(divmod(step, run)) for step in steps] for steps in _row_steps(keys, width, dtype, near)]
    return gl.SliceLayout(1, gl.DistributedLinearLayout(*bases, [], [keys // run, run]))


@gluon.constexpr_function
def _rows_layout(keys: int, width: int, dtype: gl.dtype, near: int) -> gl.SliceLayout:
    """One element for each row of a block, held by the threads that copy it, 16 bytes each."""
    unit = unit_of(dtype)
    if near == 1:
        return gl.SliceLayout(1, copy_layout(run_of(keys, width, dtype), width, unit))
    registers, lanes, warps = _row_steps(keys, width, dtype, near)
    return gl.SliceLayout(1, gl.DistributedLinearLayout(
        [[0, 2**bit] for bit in range(unit.bit_length() - 1)] + [[step, 0] for step in registers],
        [[step, 0 if step else unit << bit] for bit, step in enumerate(lanes)], [[step, 0] for step in warps], [],
        [keys, width],
    ))  # fmt: skip


@gluon.jit
def copy(buffer: gl.shared_memory_descriptor, rows: gl.tensor, wanted: gl.tensor, SIZE: gl.constexpr) -> None:
    """Start copying `SIZE` elements behind each pointer. The rest, and rows not `wanted`, become zeros."""
    columns = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, rows.type.layout.parent))[None, :]
    mask = None
    if wanted is not None:
        mask = wanted[:, None] & (columns < SIZE)
    elif buffer.shape[1] > SIZE:
        mask = columns < SIZE
    _start_copy(buffer, rows[:, None] + columns, mask)


@gluon.jit
def describe(ring: Ring, source: gl.tuple) -> gl.tensor:
    """A cache as a matrix whose rows are a slot apart."""
    LENGTH: gl.constexpr = source[2] * unit_of(ring.blocks.dtype)
    return tma.make_tensor_descriptor(
        source[0], [2**31 - 1, LENGTH], [LENGTH, 1], [ring.blocks.shape[1], ring.blocks.shape[2]], ring.blocks.layout
    )


@gluon.jit
def load_block(
    ring: Ring, stage: gl.tensor, phase: gl.tensor, plan: Plan, key: gl.tensor, page: gl.tensor, slot: gl.tensor,
    source: gl.tuple, matrix: gl.tensor, SIZE: gl.constexpr, NEAR: gl.constexpr,
) -> tuple:  # fmt: skip
    """Fill `stage` with the block from `key` on, and return the next stage and phase.

    `page` and `slot` are those at which each run begins or, with a `matrix`, the block.
    """
    KEYS: gl.constexpr = ring.blocks.shape[1]
    WIDTH: gl.constexpr = ring.blocks.shape[2]
    UNIT: gl.constexpr = unit_of(ring.blocks.dtype)
    RUN: gl.constexpr = run_of(KEYS, WIDTH, ring.blocks.dtype)
    layout: gl.constexpr = _rows_layout(KEYS, WIDTH, ring.blocks.dtype, NEAR)
    base, page_stride, slot_stride, head_stride = source
    buffer, full = ring.blocks.index(stage), ring.full.index(stage)
    begin = page.to(gl.int64) * page_stride + slot.to(gl.int64) * slot_stride + plan.kv_head.to(gl.int64) * head_stride
    whole = (key >= plan.some_from) & (key + KEYS <= plan.some_to)
    mbarrier.wait(ring.free.index(stage), phase ^ 1)
    if matrix is not None:
        if whole:
            row, column = begin // slot_stride, begin % slot_stride
            mbarrier.expect(full, KEYS * WIDTH * 16 // UNIT)
            _start_bulk_copy(matrix, [row.to(gl.int32), column.to(gl.int32) * UNIT], full, buffer)
            mbarrier.arrive(full, count=THREADS - 1)
        else:
            keys = gl.arange(0, KEYS, layout)
            held = (key + keys >= plan.some_from) & (key + keys < plan.some_to)
            copy(buffer, base + (begin + keys.to(gl.int64) * slot_stride) * UNIT, held, SIZE)
            async_copy.mbarrier_arrive(full, increment_count=False)
    else:
        within = gl.arange(0, RUN, gl.SliceLayout(0, slot.type.layout.parent)).to(gl.int64)
        offsets = (begin[:, None] + within[None, :] * slot_stride).reshape([KEYS])
        rows = base + gl.convert_layout(offsets, layout, assert_trivial=True) * UNIT
        if whole:
            copy(buffer, rows, None, SIZE)
        else:
            keys = key + gl.arange(0, KEYS, layout)
            copy(buffer, rows, (keys >= plan.some_from) & (keys < plan.some_to), SIZE)
        async_copy.mbarrier_arrive(full, increment_count=False)
    return advance(ring, stage, phase)
