"""The warp group that turns blocks of an 8-bit cache into the queries' type, which holds them exactly."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from infinishim.kernels.attention.hopper.layouts import copy_layout
from infinishim.kernels.attention.hopper.shared import Shared, advance, meet, read_plan
from infinishim.kernels.coding import widened


@gluon.jit
def widen(shared: Shared) -> None:
    """Move each block from the inlet to the ring, until the loader announces the end."""
    inlet, ring = shared.inlet, shared.ring
    layout: gl.constexpr = copy_layout(1, ring.blocks.shape[2])
    source, source_phase, target, target_phase, tile, blocks = 0, 0, 0, 0, 0, 1
    while blocks > 0:
        mbarrier.wait(shared.tile_full, tile & 1)
        blocks = read_plan(shared, tile).blocks
        meet()
        mbarrier.arrive(shared.tile_free)
        tile += 1
        for _ in range(2 * blocks):
            mbarrier.wait(inlet.full.index(source), source_phase)
            codes = inlet.blocks.index(source).load(layout)
            mbarrier.wait(ring.free.index(target), target_phase ^ 1)
            ring.blocks.index(target).store(widened(codes, ring.blocks.dtype))
            fence_async_shared()
            meet()
            mbarrier.arrive(ring.full.index(target))
            mbarrier.arrive(inlet.free.index(source))
            source, source_phase = advance(inlet, source, source_phase)
            target, target_phase = advance(ring, target, target_phase)
