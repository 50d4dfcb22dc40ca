"""Attention on Hopper GPUs, in Gluon. This module says which calls it takes, and needs no Gluon itself.

Programs stay on their multiprocessors. One warp group finds the tiles and loads their inputs, while others compute.
"""

from collections.abc import Iterator

import triton

from infinishim.core.platform import Platform
from infinishim.kernels.attention.common import has_steady_slots, key_range
from infinishim.kernels.attention.problem import AttentionProblem

THIN_ROWS = 16
"""The most (query, head) rows in a thin tile."""


def is_hopper(platform: Platform) -> bool:
    """Never under Triton's interpreter, which has no Gluon."""
    is_compiled = isinstance(key_range, triton.JITFunction)
    return (platform.vendor, platform.capability) == ("nvidia", (9, 0)) and is_compiled


def is_thin(op: AttentionProblem) -> bool:
    """Whether each sequence's queries for one KV head fit a thin tile. Those round differently from the others."""
    return op.most_queries * op.group <= THIN_ROWS and not op.batch_invariant


def obstacles(op: AttentionProblem) -> Iterator[str]:
    """What keeps the kernel from `op`."""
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
