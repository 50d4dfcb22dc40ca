"""Launch the chunked gated delta rule: `chunk_solve` on all chunks at once, then `chunk_scan` along each request.

Token i of a chunk adds `u_i k_iᵀ` to the state. With S the state before the chunk and `d(i, j)` the decay from
token j to token i, the rows u solve `(I + A) u = beta (v - d(i, start) k Sᵀ)`, where
`A[i, j] = beta_i d(i, j) k_i·k_j` for j < i. Nothing in A depends on S, so the first kernel inverts it ahead
of time and leaves the second five matrix products per chunk.
"""

from typing import NamedTuple

import triton.language as tl

from infinishim.core.platform import Platform
from infinishim.core.views import Runner
from infinishim.kernels.launch import Launch, first_fitting, padded
from infinishim.kernels.linear.chunk_scan import scan_chunks
from infinishim.kernels.linear.chunk_solve import solve_chunks, workspace_words
from infinishim.kernels.linear.common import (
    gate_arguments,
    key_arguments,
    request_arguments,
    span_count,
    tile_count,
    value_arguments,
)
from infinishim.kernels.linear.problem import DeltaProblem
from infinishim.kernels.profiles import profile_of
from infinishim.kernels.scratch import scratch_spec, with_scratch


class Tiling(NamedTuple):
    chunk: int
    values: int
    """Rows of the state in one program of the scan."""
    stages: int


_HALF = (Tiling(64, 32, 3), Tiling(64, 32, 2), Tiling(32, 32, 2), Tiling(16, 16, 1))
"""The fastest first, then those that need less shared memory."""
_FULL = (Tiling(32, 32, 1), Tiling(16, 16, 1))
_THREADS = 128


def prepare(op: DeltaProblem, platform: Platform) -> Runner:
    return first_fitting(_FULL if op.q.dtype == "float32" else _HALF, lambda tiling: _build(op, platform, tiling))


def _build(op: DeltaProblem, platform: Platform, tiling: Tiling) -> Runner:
    profile, requests = profile_of(platform), op.requests
    # Triton's interpreter cannot multiply bfloat16 matrices.
    dtype = "float32" if op.q.dtype == "bfloat16" and not platform.is_accelerator else op.q.dtype
    is_half = dtype != "float32"
    chunks = tile_count(requests, tiling.chunk) * op.heads
    words = chunks * workspace_words(tiling.chunk, 2 if is_half else 4)
    work = scratch_spec((words,), "float32", op.q.device, [op.out])
    shared = {
        **request_arguments(requests), **key_arguments(op), "work": work, "CHUNK": tiling.chunk,
        "WORDS": words // chunks, "BLOCK_K": padded(op.key_dim, 16), "OPERAND": getattr(tl, dtype),
        "PRECISION": "ieee" if profile.portable else "tf32" if is_half else "tf32x3",
    }  # fmt: skip
    solve = Launch(
        solve_chunks, (chunks,), op.q.device,
        options={"num_warps": profile.warps(_THREADS), "num_stages": 1}, **shared, **gate_arguments(op),
        # Unit keys keep the inverse small, so it can have float16's extra digits in place of range.
        INVERSE=tl.float16 if is_half and op.normalise else tl.float32, LEVELS=tiling.chunk.bit_length() - 1,
    )  # fmt: skip
    block_v = min(padded(op.value_dim, 16), tiling.values)
    scan = Launch(
        scan_chunks, (span_count(requests) * op.heads * -(-op.value_dim // block_v),), op.q.device,
        options={"num_warps": profile.warps(_THREADS)}, **shared, **value_arguments(op),
        BLOCK_V=block_v, STAGES=min(tiling.stages, profile.max_stages),
    )  # fmt: skip
    return with_scratch(work, solve, scan)
