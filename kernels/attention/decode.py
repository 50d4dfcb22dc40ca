"""Prepare the decode kernels: choose tiles and a grid from metadata alone."""

from collections.abc import Iterator
from typing import NamedTuple

from ...core.platform import Platform
from ...core.views import Runner
from ..launch import TRITON_VERSION, Launch, first_fitting, padded
from ..profiles import profile_of
from ..scratch import scratch_spec, with_scratch
from .common import key_arguments, query_arguments, score_arguments
from .decode_kernel import attend_stretch
from .decode_merge import merge_pieces, scratch_size
from .operation import Attention

MAX_ROWS = 64
"""The most (query, head) rows in one tile."""

_TILE_BYTES = 32 * 1024
_ACCUMULATOR = 16 * 512
"""The most float32 sums that one program keeps in registers."""
_UNSPLIT_KEYS = 256
"""Up to this capacity, merging would take longer than splitting saves."""
_WHOLE = 30
"""A grain so coarse that every item is one step."""
_OUTPUT = (
    "out",
    "out_seq",
    "out_token",
    "out_head",
    "out_dim",
    "lse",
    "lse_seq",
    "lse_head",
    "lse_token",
    "Q_UNIT",
)


class Tiling(NamedTuple):
    keys: int
    stages: int
    threads: int = 128
    per_multiprocessor: int = 2
    ahead: bool = True
    late: bool = False
    merge_late: bool = False
    overlap: bool = True
    merge_pieces: int = 16
    merge_warps: int = 2
    merge_dv: int = 128


def prepare(op: Attention, platform: Platform, queries: int) -> Runner:
    """Attention for any `op`, fast if sequences have about `queries` queries. Appends nothing."""
    return first_fitting(_tilings(op, platform), lambda tiling: _build(op, platform, queries, tiling))


def _tilings(op: Attention, platform: Platform) -> Iterator[Tiling]:
    """From the fastest to the one that needs the least shared memory."""
    row_bytes = (op.head_dim + op.value_dim) * op.k.itemsize
    keys = min(max(padded(_TILE_BYTES // row_bytes + 1) // 2, 32), 128)
    stages = min(3, profile_of(platform).max_stages)
    while keys >= 16:
        yield Tiling(keys, stages)
        keys //= 2
    for fewer in range(stages - 1, 0, -1):
        yield Tiling(16, fewer)


def _key_blocks(head_dim: int) -> tuple[int, int]:
    """One or two powers of two that cover a key with little waste: 576 is 512 and 64."""
    whole = padded(head_dim, 16)
    rest = padded(head_dim - whole // 2, 16)
    return (whole // 2, rest) if rest < whole // 2 else (whole, 0)


def _build(op: Attention, platform: Platform, queries: int, tiling: Tiling) -> Runner:
    profile, device, group = profile_of(platform), op.q.device, op.group
    block_dv = padded(op.value_dim, 16)
    block_m = max(16, min(padded(group * queries), MAX_ROWS, _ACCUMULATOR // block_dv))
    block_d, block_rest = _key_blocks(op.head_dim)
    span = max(1, min(queries, block_m // group))
    lanes = op.kv_heads * -(-group // block_m)
    workers = max(1, max(platform.multiprocessors, 2) * tiling.per_multiprocessor // lanes)
    split = workers > 1 and op.num_splits != 1 and op.capacity > _UNSPLIT_KEYS
    note_per_seq = op.cu_q is None and op.q.shape[1] <= span and op.batch <= workers
    overlap = (
        tiling.overlap and not profile.portable and platform.capability >= (9, 0) and TRITON_VERSION >= (3, 6)
    )
    overlapped = {"launch_pdl": True} if overlap else {}

    size = scratch_size(workers, span * op.heads if split else 0, op.value_dim)
    scratch = scratch_spec((size,), "float32", device, (*op.data, *op.indices, op.alibi, op.lse))
    query, scores = query_arguments(op), score_arguments(op)
    if op.is_decode:
        scores["window_right"] = None  # No key stands ahead of the only query.
    attend = Launch(
        attend_stretch, (lanes, workers), device,
        options={"num_warps": profile.warps(tiling.threads), "num_stages": tiling.stages, **overlapped},
        **query, **key_arguments(op), **scores, scratch=scratch, span=span,
        grain=tiling.keys.bit_length() - 1 if split else _WHOLE, note_per_seq=int(note_per_seq),
        BLOCK_M=block_m, BLOCK_N=tiling.keys, BLOCK_D=block_d, BLOCK_REST=block_rest, BLOCK_DV=block_dv,
        OVERLAP=overlap, X_AHEAD=tiling.ahead, X_LATE=tiling.late,
    )  # fmt: skip
    merge_dv = min(block_dv, tiling.merge_dv)
    merge = Launch(
        merge_pieces, (span * op.heads, op.batch if note_per_seq else workers, -(-op.value_dim // merge_dv)), device,
        options={"num_warps": tiling.merge_warps, "num_stages": 1, **overlapped},
        **{name: query[name] for name in _OUTPUT}, scratch=scratch, workers=workers, span=span,
        HEADS=op.heads, DV=op.value_dim, BLOCK_PIECES=tiling.merge_pieces, BLOCK_DV=merge_dv, OVERLAP=overlap,
        X_LATE=tiling.merge_late,
    )  # fmt: skip
    return with_scratch(scratch, attend, merge) if split else with_scratch(scratch, attend)
