"""Prepare the portable decode kernel: choose tiles and a grid from metadata alone."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from infinishim.core.platform import Platform
from infinishim.core.views import Runner
from infinishim.kernels.attention.alternatives import with_alternatives
from infinishim.kernels.attention.common import key_arguments, key_bytes, slot_arguments
from infinishim.kernels.attention.decode_kernel import attend_stretch
from infinishim.kernels.attention.decode_launches import Line, on_line
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.coding import as_loaded
from infinishim.kernels.early_launch import early_launch_options
from infinishim.kernels.launch import Launch, Steps, first_fitting, padded
from infinishim.kernels.profiles import profile_of

MIN_ROWS, MAX_ROWS = 16, 64
"""The fewest and the most (query, head) rows in one tile."""

_THREADS = 256
_TILE_BYTES = 64 * 1024
"""K and V of one tile. With two on their way, one program per multiprocessor keeps memory busy."""
_OTHER_SHARED_BYTES = 16 * 1024
_REGISTER_TILE = 8192
"""The most float32 elements of one tile in registers."""
_PAIRED_KEY_BYTES = 512
"""With larger keys and values, as in MLA, half a tile holds too few of them."""


class _Tiling(NamedTuple):
    rows: int
    keys: int
    stages: int
    residents: int
    """Programs per multiprocessor."""


def prepare(op: AttentionProblem, platform: Platform, queries: int) -> Runner:
    """Attention for any `op`, and fast if sequences have about `queries` queries. It appends nothing.

    With `num_splits` 1, no sequence is split, so that its result does not depend on the rest of the batch.
    """
    return first_fitting(
        _tilings(op, platform, queries),
        lambda tiling: with_alternatives(op, partial(_build, op, platform, queries, tiling)),
    )


def _tilings(op: AttentionProblem, platform: Platform, queries: int) -> Iterator[_Tiling]:
    """From the fastest to the one that needs the least shared memory."""
    rows = max(MIN_ROWS, min(padded(op.group * queries), MAX_ROWS, _REGISTER_TILE // padded(op.value_dim)))
    shared_memory = platform.shared_memory or 96 * 1024
    # With 8 bits there is twice the work per byte, and one program hides the other's waits.
    residents = 2 if op.k.itemsize == 1 and key_bytes(op) <= _PAIRED_KEY_BYTES else 1
    tile_bytes = min(_TILE_BYTES, (shared_memory - _OTHER_SHARED_BYTES) // 2) // residents
    if not (op.k.last_is_dense and op.v.last_is_dense and op.k.is_aligned and op.v.is_aligned):
        tile_bytes //= 4  # Narrow loads go through registers.
    least = 64 if op.k.itemsize == residents == 1 else 32
    keys = min(max(padded(tile_bytes // key_bytes(op) + 1) // 2, least), 256, _REGISTER_TILE // rows)
    stages = min(3, profile_of(platform).max_stages)
    while keys >= 16:
        yield _Tiling(rows, keys, stages, residents)
        keys //= 2
    for fewer in range(stages - 1, 0, -1):
        yield _Tiling(MIN_ROWS, 16, fewer, residents)


def _grid(op: AttentionProblem, platform: Platform, tiling: _Tiling) -> tuple[int, int]:
    """Lanes and workers."""
    lanes = op.kv_heads * -(-op.group // tiling.rows)
    return lanes, max(1, (platform.multiprocessors or 4) * tiling.residents // lanes)


def _build(op: AttentionProblem, platform: Platform, queries: int, tiling: _Tiling) -> Steps:
    grid, early = _grid(op, platform, tiling), early_launch_options(platform)
    line = Line(1 if queries == 1 else max(1, tiling.rows // op.group), tiling.keys, grid[1], gap=2)
    options = {"num_warps": profile_of(platform).warps(_THREADS // tiling.residents), "num_stages": tiling.stages}
    # A multiprocessor with room for a third program may get one, and then finishes late.
    reserve = 0 if tiling.residents == 1 else platform.shared_memory // 3 + 1024

    def attend(arguments: dict[str, Any]) -> Launch:
        return Launch(
            attend_stretch, grid, op.q.device, options=options | early, reserve=reserve, **arguments,
            **_key_arguments(op, platform), SPAN=line.span, BLOCK_M=tiling.rows, BLOCK_N=tiling.keys,
        )  # fmt: skip

    return on_line(op, platform, line, attend)


def _key_arguments(op: AttentionProblem, platform: Platform) -> dict[str, Any]:
    """The shared ones, and the powers of two that cover a key with little waste: 576 is 512 and 64."""
    arguments = slot_arguments(op, key_arguments(op, platform))
    whole = padded(op.head_dim, 16)
    rest = padded(op.head_dim - whole // 2, 16)
    block_d, block_rest = (whole // 2, rest) if rest < whole // 2 else (whole, 0)
    arguments.update(BLOCK_D=block_d, BLOCK_REST=block_rest, BLOCK_DV=padded(op.value_dim, 16))
    return arguments | {"PTX": _decodes_in_ptx(op, platform)}


def _decodes_in_ptx(op: AttentionProblem, platform: Platform) -> bool:
    """Whether a cache of 8 bits can be turned into float16 four elements at a time."""
    return (
        (op.v.itemsize, op.q.itemsize) == (1, 2)
        and op.v.is_aligned
        and op.v.last_is_dense
        and op.value_dim % 32 == 0
        and op.head_dim % 32 == 0
        and platform.vendor == "nvidia"
        and as_loaded(op.v, platform) == op.v
    )
