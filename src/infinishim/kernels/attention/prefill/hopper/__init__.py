"""The prefill kernel for Hopper GPUs, in Gluon.

One program stays on each multiprocessor and draws tiles from a counter. One warp group finds them and loads
their inputs, while the others compute.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from infinishim.core.platform import Platform
from infinishim.kernels.attention.prefill.hopper.compute import compute
from infinishim.kernels.attention.prefill.hopper.load import load
from infinishim.kernels.attention.prefill.hopper.shared import ROWS, THREADS, allocate
from infinishim.kernels.attention.prefill.launches import Shape, planned
from infinishim.kernels.attention.prefill.schedule import pieces_in
from infinishim.kernels.attention.prefill.tiles import UNSPECIALIZED
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.early_launch import early_launch_options
from infinishim.kernels.launch import Launch, Steps, padded

_SLOT_STRIDES = ("k_slot", "v_slot")
"""Compiled in, so that a thread reaches all keys of its run from one address."""
_BUFFER_BYTES = 224 * 1024
"""Shared memory for the queries and the ring."""


class Tiling(NamedTuple):
    teams: int
    keys: int
    held: bool
    sets: int
    turns: bool
    bulk: bool
    registers: int
    staged: bool = False


_TILINGS = {
    64: Tiling(2, 128, True, 1, True, False, 216),
    128: Tiling(2, 128, True, 1, True, True, 232),
    256: Tiling(2, 64, False, 1, True, True, 216),
}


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
    """The launches for an `op` that has no `obstacle`."""
    return build(op, platform, _TILINGS[_width(op)])


def build(op: AttentionProblem, platform: Platform, tiling: Tiling) -> Steps:
    width, rows = _width(op), tiling.teams * ROWS.value
    options = {"num_warps": THREADS.value // 32, "maxnreg": 512 // (tiling.teams + 1) // 8 * 8}

    def attend(arguments: dict[str, Any]) -> Launch:
        return Launch(
            _prefill_hopper, (min(arguments["most_units"], platform.multiprocessors),), op.q.device,
            options=options | early_launch_options(platform),
            **{name: value for name, value in arguments.items() if name in _prefill_hopper.arg_names},
            WIDTH=width, KEYS=tiling.keys, TEAMS=tiling.teams, SETS=tiling.sets, HELD=tiling.held, TURNS=tiling.turns,
            STAGES=(_BUFFER_BYTES // (2 * width) - tiling.sets * rows) // tiling.keys, REGISTERS=tiling.registers,
            BULK=tiling.bulk and _is_matrix(op, tiling.keys), STAGED=tiling.staged,
        )  # fmt: skip

    return planned(op, platform, Shape(rows, tiling.keys, platform.multiprocessors, draws=True), attend)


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
    most_units: gl.tensor, has_plan: gl.tensor, scratch: gl.tensor,
    GROUP: gl.constexpr, KV_HEADS: gl.constexpr, PAGE: gl.constexpr, PACKED: gl.constexpr, D: gl.constexpr,
    DV: gl.constexpr, EARLY: gl.constexpr, WIDTH: gl.constexpr, KEYS: gl.constexpr,
    TEAMS: gl.constexpr, SETS: gl.constexpr, STAGES: gl.constexpr, HELD: gl.constexpr, TURNS: gl.constexpr,
    BULK: gl.constexpr, STAGED: gl.constexpr, REGISTERS: gl.constexpr,
) -> None:  # fmt: skip
    shared = allocate(q.dtype.element_ty, TEAMS, SETS, STAGES, KEYS, WIDTH)
    FLOORED: gl.constexpr = window_left is not None or leftpad is not None
    piece_rows = pieces_in(scratch, batch, most_units)
    # The loader goes first: only there do arguments stay in constant memory, where they cost no registers.
    # Gluon cannot assign a tuple that holds None, so the tuples are spelled out in place.
    if TEAMS == 2:
        gl.warp_specialize(
            [
                (load, (
                    shared, (q, q_seq, q_token, q_head), (k, k_page, k_slot, k_head), (v, v_page, v_slot, v_head),
                    (cu_q, cu_q_step, batch, q_len),
                    (kv_lens, kv_lens_step, cu_k, cu_k_step, leftpad, leftpad_step, kv_len, appended, capacity),
                    (table, table_seq, table_step, batch_idx, batch_idx_step, pages), (window_left, window_right),
                    most_units, has_plan, scratch, GROUP, KV_HEADS, PAGE, PACKED, D, DV, BULK, EARLY,
                )),
                (compute, (
                    0, shared, (out, out_seq, out_token, out_head), (lse, lse_seq, lse_token, lse_head),
                    (window_left, window_right), (alibi, alibi_seq, alibi_step), (sinks, sinks_step), scale, softcap,
                    piece_rows, GROUP, GROUP * KV_HEADS, DV, FLOORED, HELD, TURNS, STAGED,
                )),
                (compute, (
                    1, shared, (out, out_seq, out_token, out_head), (lse, lse_seq, lse_token, lse_head),
                    (window_left, window_right), (alibi, alibi_seq, alibi_step), (sinks, sinks_step), scale, softcap,
                    piece_rows, GROUP, GROUP * KV_HEADS, DV, FLOORED, HELD, TURNS, STAGED,
                )),
            ],
            [4, 4],
            [REGISTERS, REGISTERS],
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (load, (
                    shared, (q, q_seq, q_token, q_head), (k, k_page, k_slot, k_head), (v, v_page, v_slot, v_head),
                    (cu_q, cu_q_step, batch, q_len),
                    (kv_lens, kv_lens_step, cu_k, cu_k_step, leftpad, leftpad_step, kv_len, appended, capacity),
                    (table, table_seq, table_step, batch_idx, batch_idx_step, pages), (window_left, window_right),
                    most_units, has_plan, scratch, GROUP, KV_HEADS, PAGE, PACKED, D, DV, BULK, EARLY,
                )),
                (compute, (
                    0, shared, (out, out_seq, out_token, out_head), (lse, lse_seq, lse_token, lse_head),
                    (window_left, window_right), (alibi, alibi_seq, alibi_step), (sinks, sinks_step), scale, softcap,
                    piece_rows, GROUP, GROUP * KV_HEADS, DV, FLOORED, HELD, TURNS, STAGED,
                )),
                (compute, (
                    1, shared, (out, out_seq, out_token, out_head), (lse, lse_seq, lse_token, lse_head),
                    (window_left, window_right), (alibi, alibi_seq, alibi_step), (sinks, sinks_step), scale, softcap,
                    piece_rows, GROUP, GROUP * KV_HEADS, DV, FLOORED, HELD, TURNS, STAGED,
                )),
                (compute, (
                    2, shared, (out, out_seq, out_token, out_head), (lse, lse_seq, lse_token, lse_head),
                    (window_left, window_right), (alibi, alibi_seq, alibi_step), (sinks, sinks_step), scale, softcap,
                    piece_rows, GROUP, GROUP * KV_HEADS, DV, FLOORED, HELD, TURNS, STAGED,
                )),
            ],
            [4, 4, 4],
            [REGISTERS, REGISTERS, REGISTERS],
        )  # fmt: skip
