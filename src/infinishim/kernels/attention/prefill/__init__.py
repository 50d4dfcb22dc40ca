"""Attention for sequences of many queries, a tile of queries at a time.

No index is trusted. A length is clamped to [0, capacity], an offset to its tensor, and a page id or cache
row to the pool, so a sequence with a wild index attends to whatever the clamped one names. If query
offsets fall, the rows of `out` that they cover twice or not at all are unspecified. Nothing outside the
call's tensors is read or written.
"""

from collections.abc import Iterator

import triton

from infinishim.core.platform import Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import Runner
from infinishim.kernels.attention.common import has_steady_slots
from infinishim.kernels.attention.prefill import portable, trial
from infinishim.kernels.attention.prefill.tiles import is_cramped, tile_keys
from infinishim.kernels.attention.problem import AttentionProblem

__all__ = ["is_hopper", "notes", "prepare", "suits_hopper"]


def prepare(op: AttentionProblem, platform: Platform) -> Runner:
    """Keys in `op.k_new` must be in the cache, and rotary applied to the queries, before this runs."""
    if suits_hopper(op, platform) and not trial.fault(op, platform):
        from infinishim.kernels.attention.prefill import hopper

        return hopper.prepare(op, platform)
    return portable.prepare(op, platform)


def suits_hopper(op: AttentionProblem, platform: Platform) -> bool:
    return is_hopper(platform) and not any(_obstacles(op))


def notes(op: AttentionProblem, platform: Platform) -> Iterator[Reason]:
    """Why a Hopper GPU runs a slower kernel for `op` than its best, if it does."""
    if is_hopper(platform):
        obstacles = list(_obstacles(op)) or list(filter(None, [trial.fault(op, platform)]))
        for obstacle in obstacles:
            yield Reason("slower-kernel", f"runs the portable prefill kernel: {obstacle}")
        if is_cramped(op) and not obstacles:
            why = f"Triton {triton.__version__} spills the registers of the larger ones; 3.6 to 3.8 do not"
            yield Reason("slower-kernel", f"runs long prefills in smaller tiles: {why}")


def is_hopper(platform: Platform) -> bool:
    """Never under Triton's interpreter, which has no Gluon."""
    return (platform.vendor, platform.capability) == ("nvidia", (9, 0)) and isinstance(tile_keys, triton.JITFunction)


def _obstacles(op: AttentionProblem) -> Iterator[str]:
    if op.q.itemsize != 2:
        yield f"q is {op.q.dtype}; the Hopper kernel needs float16 or bfloat16"
    unit = 16 if op.k.itemsize == 1 else 8
    if not all(0 < size <= 256 and size % unit == 0 for size in (op.head_dim, op.value_dim)):
        yield f"head sizes are {op.head_dim} and {op.value_dim}; the Hopper kernel needs multiples of {unit} up to 256"
    for spec in (op.q, op.k, op.v, op.out):
        if not (spec.is_aligned and spec.last_is_dense):
            yield f"{spec.name} has strides {spec.strides}; the Hopper kernel needs dense rows on 16-byte boundaries"
    if not has_steady_slots(op):
        yield "slots lie further apart than pages; the Hopper kernel needs each page's slots together"
    if (op.page_size or 0) % 8:
        yield f"block size is {op.page_size}; the Hopper kernel needs a multiple of 8"
    if not op.scale > 0:
        yield f"scale is {op.scale}; the Hopper kernel needs a positive one"
    # Offsets into these have 32 bits. They count 16 bytes each, and for lse 4.
    if max(op.q.extent, op.out.extent) >= 2**35 or (op.lse and op.lse.extent >= 2**33):
        yield "q or out spans 32 GiB or more; the Hopper kernel needs less"
