"""Copy blocks of K and V into the ring.

`cp.async` costs the same for small pages as for large ones, and fills unused slots with zeros, so that no NaN
in the cache reaches a product. Whole blocks of a paged cache may go by the tensor memory accelerator,
which draws less power.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from infinishim.kernels.attention.common import cache_row, page_of
from infinishim.kernels.attention.prefill.hopper.shared import THREADS, UNIT, Plan, Shared, advance, copy_layout

RUN = gl.constexpr(8)
"""Consecutive keys that a thread copies. They must lie in one page."""
_BOX = gl.constexpr(64)
"""Columns of a box: the 128 bytes that are swizzled together."""

# Triton 3.9 renames both.
_start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
_start_bulk_copy = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


@gluon.constexpr_function
def _run_layout(keys: int, width: int) -> gl.SliceLayout:
    """One element for each run of `copy_layout(RUN, width)`, held by the threads that copy that run."""
    shape, steps = [keys // RUN.value, RUN.value], [1, 2, 4, 8, 16, 32]
    same_run = [[0, 0] for step in steps if step < width // UNIT.value]
    spread = same_run + [[step, 0] for step in steps if step < shape[0]]
    next_key = [[0, step] for step in steps if step < shape[1]]
    return gl.SliceLayout(1, gl.DistributedLinearLayout(next_key + spread[7:], spread[:5], spread[5:7], [], shape))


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
def describe(shared: Shared, source: gl.tuple, SPAN: gl.constexpr) -> gl.tensor:
    """A cache as a matrix whose rows are a slot apart, to be copied in boxes of `SPAN` keys."""
    LENGTH: gl.constexpr = source[2] * UNIT
    return tma.make_tensor_descriptor(source[0], [2**31 - 1, LENGTH], [LENGTH, 1], [SPAN, _BOX], shared.ring.layout)


@gluon.jit
def _offsets(
    plan: Plan, keys: gl.tensor, source: gl.tuple, paging: gl.tuple, PAGE: gl.constexpr
) -> gl.tensor:  # fmt: skip
    """Where each of `keys` is, in units from the start of K or V."""
    if paging[0] is None:
        page, slot = cache_row(plan.seq, paging[3], paging[4], paging[5]), plan.origin + keys
    else:
        at, entries = keys.to(gl.uint32), paging[0] + plan.seq.to(gl.int64) * paging[1]
        page, slot = page_of(entries, paging[2], at, at < plan.some_to, paging[5], PAGE), at % PAGE
    return page * source[1] + slot.to(gl.int64) * source[2] + plan.kv_head.to(gl.int64) * source[3]


@gluon.jit
def _load_rows(
    shared: Shared, stage: gl.tensor, phase: gl.tensor, plan: Plan, key: gl.tensor, whole: gl.tensor, source: gl.tuple,
    paging: gl.tuple, PAGE: gl.constexpr, SIZE: gl.constexpr,
) -> None:  # fmt: skip
    KEYS: gl.constexpr = shared.ring.shape[1]
    runs: gl.constexpr = _run_layout(KEYS, shared.ring.shape[2])
    layout: gl.constexpr = gl.SliceLayout(1, copy_layout(RUN, shared.ring.shape[2]))
    begin = _offsets(plan, key + gl.arange(0, KEYS // RUN, runs) * RUN, source, paging, PAGE)
    within = gl.arange(0, RUN, gl.SliceLayout(0, runs.parent)).to(gl.int64)
    offsets = (begin[:, None] + within[None, :] * source[2]).reshape([KEYS])
    rows = source[0] + gl.convert_layout(offsets, layout, assert_trivial=True) * UNIT
    mbarrier.wait(shared.block_free.index(stage), phase ^ 1)
    if whole:
        copy(shared.ring.index(stage), rows, None, SIZE)
    else:
        keys = key + gl.arange(0, KEYS, layout)
        copy(shared.ring.index(stage), rows, (keys >= plan.some_from) & (keys < plan.some_to), SIZE)
    async_copy.mbarrier_arrive(shared.block_full.index(stage), increment_count=False)


@gluon.jit
def _load_boxes(
    shared: Shared, stage: gl.tensor, phase: gl.tensor, plan: Plan, key: gl.tensor, source: gl.tuple, paging: gl.tuple,
    matrix: gl.tensor, PAGE: gl.constexpr,
) -> None:  # fmt: skip
    """In shared memory a block lies as whole columns of boxes, one after another."""
    SPAN: gl.constexpr = matrix.block_shape[0]
    DOWN: gl.constexpr = shared.ring.shape[1] // SPAN
    ACROSS: gl.constexpr = shared.ring.shape[2] // _BOX
    boxes = shared.ring._reinterpret(
        shared.ring.dtype, [shared.ring.shape[0] * ACROSS * DOWN, SPAN, _BOX], shared.ring.layout
    )
    first_row = (plan.kv_head * source[3].to(gl.int64) // source[2]).to(gl.int32)
    column = (plan.kv_head * source[3].to(gl.int64) % source[2]).to(gl.int32) * UNIT
    page_rows = (source[1].to(gl.int64) // source[2]).to(gl.int32)
    entries = paging[0] + plan.seq.to(gl.int64) * paging[1]
    rows: gl.tuple = ()
    for down in gl.static_range(DOWN):
        at = (key + down * SPAN).to(gl.uint32)
        page = page_of(entries, paging[2], at, True, paging[5], PAGE).to(gl.int32)
        rows += (first_row + page * page_rows + (at % PAGE).to(gl.int32),)
    full = shared.block_full.index(stage)
    mbarrier.wait(shared.block_free.index(stage), phase ^ 1)
    mbarrier.expect(full, ACROSS * DOWN * SPAN * _BOX * 2)
    for down in gl.static_range(DOWN):
        for across in gl.static_range(ACROSS):
            box = boxes.index((stage * ACROSS + across) * DOWN + down)
            _start_bulk_copy(matrix, [rows[down], column + across * _BOX], full, box)
    mbarrier.arrive(full, count=THREADS - 1)


@gluon.jit
def load_block(
    shared: Shared, stage: gl.tensor, phase: gl.tensor, plan: Plan, key: gl.tensor, source: gl.tuple, paging: gl.tuple,
    matrix: gl.tensor, PAGE: gl.constexpr, SIZE: gl.constexpr,
) -> tuple:  # fmt: skip
    """Fill `stage` with the block of K or V from `key` on, and return the next stage and phase."""
    whole = (key >= plan.some_from) & (key + shared.ring.shape[1] <= plan.some_to)
    if matrix is None:
        _load_rows(shared, stage, phase, plan, key, whole, source, paging, PAGE, SIZE)
    elif whole:
        _load_boxes(shared, stage, phase, plan, key, source, paging, matrix, PAGE)
    else:
        _load_rows(shared, stage, phase, plan, key, False, source, paging, PAGE, SIZE)
    return advance(shared, stage, phase)
