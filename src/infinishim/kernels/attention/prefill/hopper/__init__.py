"""The prefill kernel for Hopper GPUs, in Gluon.

One program stays on each multiprocessor and draws tiles from a counter. One warp group finds them and loads
their inputs, while the others compute.
"""

from functools import partial
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from infinishim.core.platform import Platform
from infinishim.kernels.attention.prefill.division import Shape, divide, most_keys
from infinishim.kernels.attention.prefill.hopper.compute import compute
from infinishim.kernels.attention.prefill.hopper.load import load
from infinishim.kernels.attention.prefill.hopper.shared import ROWS, TEAMS, THREADS, allocate
from infinishim.kernels.attention.prefill.launches import planned
from infinishim.kernels.attention.prefill.schedule import pieces_in
from infinishim.kernels.attention.prefill.tiles import UNSPECIALIZED, is_cramped
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.early_launch import early_launch_options
from infinishim.kernels.launch import Launch, Steps, padded

_SLOT_STRIDES = ("k_slot", "v_slot")
"""Compiled in, so that a thread reaches all keys of its run from one address."""
_BUFFER_BYTES = 224 * 1024
"""Shared memory for the queries and the ring."""
_TILE_ROWS = TEAMS.value * ROWS.value
_REGISTERS = 168
"""Per thread at launch: all that there are for three warp groups."""
_BRIEF_KEYS = 1024
"""Up to this many keys in a unit of work, its start and end count for more than its steps."""


class Tiling(NamedTuple):
    keys: int
    """In a block."""
    bulk: bool
    """Whether whole blocks come by the tensor memory accelerator, where the cache allows."""
    registers: int = 216
    """Per computing thread, once the loader has given up what it does not need."""
    staged: bool = False
    """Whether results pass through shared memory."""


_TILINGS = {
    64: (Tiling(128, False, staged=True), Tiling(128, True, staged=True)),
    128: (Tiling(64, False, staged=True), Tiling(128, True, 232)),
    256: (Tiling(64, False), Tiling(64, True)),
}
"""By the heads' width: for brief units of work, and for long ones."""


def _width(op: AttentionProblem) -> int:
    return padded(max(op.head_dim, op.value_dim), 64)


def _is_matrix(op: AttentionProblem, keys: int) -> bool:
    """Whether the tensor memory accelerator can read the caches, with each block of `keys` in one page."""
    for cache in (op.k, op.v):
        page, slot, head = (0, *cache.strides)[-4:-1]
        if not (op.table and cache.shape[-1] == _width(op) <= slot and page % slot == 0):
            return False
        if (head % slot and head * (op.kv_heads - 1) + _width(op) > slot) or cache.extent >= 2**32 * slot - 2 * slot:
            return False
    return op.k.shape[1] % keys == 0


def prepare(op: AttentionProblem, platform: Platform) -> Steps:
    """The launches for an `op` that suits the kernel."""
    pieces = divide(op, Shape(_TILE_ROWS, 0, platform.multiprocessors)).pieces
    is_brief = most_keys(op) <= _BRIEF_KEYS * max(pieces, 1) or op.most_queries * op.group <= _TILE_ROWS
    brief, long = _TILINGS[_width(op)]
    if is_cramped(op):
        long = brief._replace(bulk=True)
    tilings = (brief, long) if is_brief and not op.batch_invariant else (long, brief)
    return build(op, platform, *tilings)


def build(op: AttentionProblem, platform: Platform, tiling: Tiling, *others: Tiling) -> Steps:
    """The launches with one tiling. The `others` are only compiled."""
    shape = Shape(_TILE_ROWS, tiling.keys, platform.multiprocessors, draws=True)
    return planned(op, platform, shape, *(partial(_attend, op, platform, each) for each in (tiling, *others)))


def _attend(op: AttentionProblem, platform: Platform, tiling: Tiling, arguments: dict[str, Any]) -> Launch:
    width = _width(op)
    return Launch(
        _prefill_hopper, (min(arguments["most_units"], platform.multiprocessors),), op.q.device,
        options={"num_warps": THREADS.value // 32, "maxnreg": _REGISTERS, **early_launch_options(platform)},
        **{name: value for name, value in arguments.items() if name in _prefill_hopper.arg_names},
        WIDTH=width, KEYS=tiling.keys, STAGES=(_BUFFER_BYTES // (2 * width) - _TILE_ROWS) // tiling.keys,
        BULK=tiling.bulk and _is_matrix(op, tiling.keys), STAGED=tiling.staged, REGISTERS=tiling.registers,
    )  # fmt: skip


@gluon.jit(do_not_specialize=[name for name in UNSPECIALIZED if name not in _SLOT_STRIDES])
def _prefill_hopper(
    q: gl.tensor, q_seq: gl.tensor, q_token: gl.tensor, q_head: gl.tensor,
    out: gl.tensor, out_seq: gl.tensor, out_token: gl.tensor, out_head: gl.tensor,
    lse: gl.tensor, lse_seq: gl.tensor, lse_head: gl.tensor, lse_token: gl.tensor,
    cu_q: gl.tensor, cu_q_step: gl.tensor, batch: gl.tensor, q_len: gl.tensor,
    k: gl.tensor, k_page: gl.tensor, k_slot: gl.constexpr, k_head: gl.tensor,
    v: gl.tensor, v_page: gl.tensor, v_slot: gl.constexpr, v_head: gl.tensor,
    table: gl.tensor, table_seq: gl.tensor, table_step: gl.tensor, kv_lens: gl.tensor, kv_lens_step: gl.tensor,
    cu_k: gl.tensor, cu_k_step: gl.tensor, batch_idx: gl.tensor, batch_idx_step: gl.tensor,
    leftpad: gl.tensor, leftpad_step: gl.tensor, kv_len: gl.tensor, appended: gl.tensor, capacity: gl.tensor,
    pages: gl.tensor, scale: gl.tensor, softcap: gl.tensor, alibi: gl.tensor, alibi_seq: gl.tensor,
    alibi_step: gl.tensor, window_left: gl.tensor, window_right: gl.tensor, sinks: gl.tensor, sinks_step: gl.tensor,
    most_units: gl.tensor, even_pieces: gl.tensor, scratch: gl.tensor,
    GROUP: gl.constexpr, KV_HEADS: gl.constexpr, PAGE: gl.constexpr, PACKED: gl.constexpr, D: gl.constexpr,
    DV: gl.constexpr, EARLY: gl.constexpr, WIDTH: gl.constexpr, KEYS: gl.constexpr, STAGES: gl.constexpr,
    BULK: gl.constexpr, STAGED: gl.constexpr, REGISTERS: gl.constexpr,
) -> None:  # fmt: skip
    shared = allocate(q.dtype.element_ty, STAGES, KEYS, WIDTH)
    FLOORED: gl.constexpr = window_left is not None or leftpad is not None
    HELD: gl.constexpr = WIDTH <= 128
    piece_rows = pieces_in(scratch, batch, most_units)
    # The loader goes first: only there do arguments stay in constant memory, where they cost no registers.
    # Gluon cannot assign a tuple that holds None, so the tuples are spelled out in place.
    gl.warp_specialize(
        [
            (load, (
                shared, (q, q_seq, q_token, q_head), (k, k_page, k_slot, k_head), (v, v_page, v_slot, v_head),
                (cu_q, cu_q_step, batch, q_len),
                (kv_lens, kv_lens_step, cu_k, cu_k_step, leftpad, leftpad_step, kv_len, appended, capacity),
                (table, table_seq, table_step, batch_idx, batch_idx_step, pages), (window_left, window_right),
                most_units, even_pieces, scratch, GROUP, KV_HEADS, PAGE, PACKED, D, DV, BULK, EARLY,
            )),
            (compute, (
                0, shared, (out, out_seq, out_token, out_head), (lse, lse_seq, lse_token, lse_head),
                (window_left, window_right), (alibi, alibi_seq, alibi_step), (sinks, sinks_step), scale, softcap,
                piece_rows, GROUP, GROUP * KV_HEADS, DV, FLOORED, HELD, STAGED,
            )),
            (compute, (
                1, shared, (out, out_seq, out_token, out_head), (lse, lse_seq, lse_token, lse_head),
                (window_left, window_right), (alibi, alibi_seq, alibi_step), (sinks, sinks_step), scale, softcap,
                piece_rows, GROUP, GROUP * KV_HEADS, DV, FLOORED, HELD, STAGED,
            )),
        ],
        [4, 4],
        [REGISTERS, REGISTERS],
    )  # fmt: skip
