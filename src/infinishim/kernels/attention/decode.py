"""Prepare the decode kernels: choose tiles and a grid from metadata alone."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from infinishim.core.platform import Platform
from infinishim.core.views import Runner
from infinishim.kernels.attention.common import key_arguments, query_arguments, score_arguments, slot_arguments
from infinishim.kernels.attention.decode_kernel import attend_stretch
from infinishim.kernels.attention.decode_merge import merge_pieces, scratch_size
from infinishim.kernels.attention.pieces import OUTPUT
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.coding import as_loaded
from infinishim.kernels.early_launch import early_launch_options
from infinishim.kernels.launch import Launch, first_fitting, padded
from infinishim.kernels.profiles import profile_of
from infinishim.kernels.scratch import scratch_spec, with_scratch

MIN_ROWS, MAX_ROWS = 16, 64
"""The fewest and the most (query, head) rows in one tile."""

_THREADS = 256
_TILE_BYTES = 64 * 1024
"""K and V of one tile. With two on their way, one program per multiprocessor keeps memory busy."""
_OTHER_SHARED_BYTES = 16 * 1024
_REGISTER_TILE = 8192
"""The most float32 elements of one tile in registers."""
_GAP = 2
"""Starting on a sequence takes about as long as this many tiles."""
_UNSPLIT_KEYS = 256
"""Up to this capacity, a second launch takes longer than splitting saves."""
_WHOLE = 30
"""A grain so coarse that every item is one step."""
_WIDE_PIECES = 4
"""Pieces that the merge reads at once when it takes whole rows."""
_MERGE_PROGRAMS = 2048
"""Starting more than these takes longer than the deep merge saves."""


class _Tiling(NamedTuple):
    rows: int
    keys: int
    stages: int


def prepare(op: AttentionProblem, platform: Platform, queries: int) -> Runner:
    """Attention for any `op`, and fast if sequences have about `queries` queries. It appends nothing.

    With `num_splits` 1, no sequence is split, so that its result does not depend on the rest of the batch.
    """
    return first_fitting(_tilings(op, platform, queries), lambda tiling: _build(op, platform, queries, tiling))


def _residents(op: AttentionProblem) -> int:
    """Programs per multiprocessor. With 8 bits there is twice the work per byte, and one hides the other's waits."""
    return 2 if op.k.itemsize == 1 else 1


def _tilings(op: AttentionProblem, platform: Platform, queries: int) -> Iterator[_Tiling]:
    """From the fastest to the one that needs the least shared memory."""
    rows = max(MIN_ROWS, min(padded(op.group * queries), MAX_ROWS, _REGISTER_TILE // padded(op.value_dim)))
    shared_memory = platform.shared_memory or 96 * 1024
    tile_bytes = min(_TILE_BYTES, (shared_memory - _OTHER_SHARED_BYTES) // 2) // _residents(op)
    if not (op.k.last_is_dense and op.v.last_is_dense and op.k.is_aligned and op.v.is_aligned):
        tile_bytes //= 4  # Narrow loads go through registers.
    fitting = padded(tile_bytes // ((op.head_dim + op.value_dim) * op.k.itemsize) + 1) // 2
    keys = min(max(fitting, 32), 256, _REGISTER_TILE // rows)
    stages = min(3, profile_of(platform).max_stages)
    while keys >= 16:
        yield _Tiling(rows, keys, stages)
        keys //= 2
    for fewer in range(stages - 1, 0, -1):
        yield _Tiling(MIN_ROWS, 16, fewer)


def _build(op: AttentionProblem, platform: Platform, queries: int, tiling: _Tiling) -> Runner:
    batch, q_len, device = op.batch, op.q.shape[-3], op.q.device
    span = 1 if queries == 1 else max(1, tiling.rows // op.group)
    piece_tokens = min(span, q_len)
    lanes = op.kv_heads * -(-op.group // tiling.rows)
    workers = max(1, (platform.multiprocessors or 4) * _residents(op) // lanes)
    split = workers > 1 and op.num_splits != 1 and op.capacity > _UNSPLIT_KEYS
    note_per_seq = batch <= workers and q_len <= span
    # Steps are one tile long, unless the line of batched queries could then overflow 32 bits.
    most_keys = batch * op.capacity * (-(-q_len // span) if op.cu_q is None else 1)
    grain = min(max(tiling.keys.bit_length() - 1, most_keys.bit_length() - 29), _WHOLE) if split else _WHOLE

    size = scratch_size(workers, piece_tokens * op.heads if split else 0, op.value_dim)
    scratch = scratch_spec((size,), "float32", device, op.tensors)
    query, scores, early = query_arguments(op), score_arguments(op), early_launch_options(platform)
    if op.is_decode:
        scores["window_right"] = None  # No key stands ahead of the only query.
    shared = {"scratch": scratch, "piece_tokens": piece_tokens, "EARLY": bool(early)}
    profile = profile_of(platform)
    attend = Launch(
        attend_stretch, (lanes, workers), device,
        options={"num_warps": profile.warps(_THREADS // _residents(op)), "num_stages": tiling.stages, **early},
        **query, **_key_arguments(op, platform), **scores, **shared,
        grain=grain, gap=_GAP if split and batch > workers else 0, note_per_seq=int(note_per_seq),
        SPAN=span, BLOCK_M=tiling.rows, BLOCK_N=tiling.keys,
    )  # fmt: skip
    # Built even if unused, so that a wider table compiles nothing.
    grid, tiles = _merge_layout(op, workers, piece_tokens * op.heads, batch if note_per_seq else workers)
    merge = Launch(
        merge_pieces, grid, device, options={"num_warps": 1, "num_stages": 1, **early},
        **{name: query[name] for name in OUTPUT}, **shared, **tiles,
        workers=workers, HEADS=op.heads, DV=op.value_dim,
    )  # fmt: skip
    return with_scratch(scratch, attend, merge) if split else with_scratch(scratch, attend)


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


def _merge_layout(op: AttentionProblem, workers: int, rows: int, notes: int) -> tuple[tuple[int, ...], dict[str, int]]:
    """The merge's grid and tiles. Both kinds of tile are compiled in, so that the batch picks no variant."""
    wide_dv = min(padded(op.value_dim), 128)
    deep_pieces = min(padded(workers), 128)
    deep_dv = min(wide_dv, max(8, 512 // deep_pieces))
    deep = workers > _WIDE_PIECES * op.batch and rows * notes * op.value_dim <= _MERGE_PROGRAMS * deep_dv
    tiles = {"WIDE_PIECES": _WIDE_PIECES, "WIDE_DV": wide_dv, "DEEP_PIECES": deep_pieces, "DEEP_DV": deep_dv}
    return (rows, notes, -(-op.value_dim // (deep_dv if deep else wide_dv))), {**tiles, "deep": int(deep)}
