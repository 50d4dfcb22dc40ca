"""What the loading warps and the computing warps hand each other in shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from infinishim.kernels.attention.hopper.layouts import ROWS, THREADS, block_layout

meet = getattr(gl, "barrier", None) or gl.thread_barrier
"""Wait for all threads of the warp group. Later releases of Triton rename it."""


class Plan(NamedTuple):
    """One tile, as the loader found it. A plan of no blocks ends the kernel."""

    blocks: gl.tensor
    last_block: gl.tensor
    """The first key of the last block. Blocks are taken from there downwards."""
    some_from: gl.tensor
    """From here on, the fields are those of `read_unit`."""
    some_to: gl.tensor
    all_from: gl.tensor
    all_to: gl.tensor
    position: gl.tensor
    seq: gl.tensor
    start: gl.tensor
    queries: gl.tensor
    kv_head: gl.tensor
    row: gl.tensor
    piece: gl.tensor
    stored: gl.tensor
    origin: gl.tensor


_FIELDS = gl.constexpr(len(Plan._fields))
_WORDS = gl.constexpr(16)
"""The power of two that holds them."""
_PLANS = gl.constexpr(4)
"""Plans that are kept: a tile's results are written after the next has begun, and the loader runs ahead."""


class Ring(NamedTuple):
    """Blocks in the order of their use: K0, K1, V0, K2, V1 and so on.

    A block's barriers flip each time that it has been filled, or has become free.
    """

    blocks: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


class Shared(NamedTuple):
    plans: gl.shared_memory_descriptor
    q: gl.shared_memory_descriptor
    """A buffer for each team."""
    tile_full: gl.shared_memory_descriptor
    tile_free: gl.shared_memory_descriptor
    inlet: Ring
    """What the loader fills. It is the ring, unless a warp group widens a cache of 8 bits."""
    ring: Ring
    """What the teams read."""


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for at in gl.static_range(COUNT):
        mbarrier.init(barriers.index(at), ARRIVALS)
    return barriers


@gluon.jit
def _ring(
    DTYPE: gl.constexpr, STAGES: gl.constexpr, KEYS: gl.constexpr, WIDTH: gl.constexpr, WRITERS: gl.constexpr,
    READERS: gl.constexpr,
) -> Ring:  # fmt: skip
    blocks = gl.allocate_shared_memory(DTYPE, [STAGES, KEYS, WIDTH], block_layout(DTYPE, WIDTH))
    return Ring(blocks, _barriers(STAGES, WRITERS), _barriers(STAGES, READERS))


@gluon.jit
def allocate(
    DTYPE: gl.constexpr, CODE: gl.constexpr, TEAMS: gl.constexpr, STAGES: gl.constexpr, INLETS: gl.constexpr,
    KEYS: gl.constexpr, WIDTH: gl.constexpr, HEIGHT: gl.constexpr,
) -> Shared:  # fmt: skip
    """A buffer is full once each loading thread's copies have landed; a tile also waits for its plan."""
    if HEIGHT < ROWS and CODE != DTYPE:
        ring = _ring(gl.uint16, STAGES, KEYS, WIDTH // 2, THREADS, 1)
        inlet = ring
    elif INLETS:
        inlet, ring = _ring(CODE, INLETS, KEYS, WIDTH, THREADS, 1), _ring(DTYPE, STAGES, KEYS, WIDTH, 1, TEAMS)
    else:
        ring = _ring(DTYPE, STAGES, KEYS, WIDTH, THREADS, TEAMS)
        inlet = ring
    return Shared(
        gl.allocate_shared_memory(gl.int32, [_PLANS, _WORDS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        gl.allocate_shared_memory(DTYPE, [TEAMS, HEIGHT, WIDTH], block_layout(DTYPE, WIDTH)),
        _barriers(1, THREADS + 1).index(0),
        _barriers(1, TEAMS + (INLETS > 0)).index(0),
        inlet,
        ring,
    )


@gluon.jit
def advance(ring: Ring, stage: gl.tensor, phase: gl.tensor) -> tuple:
    """The next stage of a ring, and the parity of the pass over it."""
    wraps = stage == ring.blocks.shape[0] - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def write_plan(shared: Shared, tile: gl.tensor, fields: gl.tuple) -> None:
    """Set the plan of this program's `tile`-th tile. Fields that are left out are 0."""
    at = gl.arange(0, _WORDS, gl.BlockedLayout([1], [32], [4], [0]))
    words = gl.zeros_like(at)
    for field in gl.static_range(len(fields)):
        words = gl.where(at == field, fields[field], words)
    shared.plans.index(tile % _PLANS).store(words)


@gluon.jit
def read_plan(shared: Shared, tile: gl.tensor) -> Plan:
    # Every thread holds all the words, so picking one out compiles to nothing.
    layout: gl.constexpr = gl.BlockedLayout([_WORDS], [32], [4], [0])
    words, at = shared.plans.index(tile % _PLANS).load(layout), gl.arange(0, _WORDS, layout)
    fields: gl.tuple = ()
    for field in gl.static_range(_FIELDS):
        fields += (gl.sum(gl.where(at == field, words, 0), 0),)
    return Plan(*fields)


@gluon.jit
def team_rows(plan: Plan, team: gl.tensor, HEIGHT: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """A team's rows within their sequence. They are unsigned, which makes dividing them cheap."""
    return (plan.row + team * HEIGHT + gl.arange(0, HEIGHT, LAYOUT)).to(gl.uint32)


@gluon.jit
def places(plan: Plan, rows: gl.tensor, strides: gl.tuple, GROUP: gl.constexpr) -> tuple:
    """The 32-bit offsets of `rows` under strides for (sequence, token, head), and which of the rows exist."""
    seq_stride, token_stride, head_stride = strides
    base = plan.seq * seq_stride + plan.start * token_stride + plan.kv_head * GROUP * head_stride
    return base + rows // GROUP * token_stride + rows % GROUP * head_stride, rows < plan.queries * GROUP
