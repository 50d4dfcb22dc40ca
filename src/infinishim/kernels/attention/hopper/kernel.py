"""The kernel's entry, which gives each warp group its part."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from infinishim.kernels.attention.hopper.compute import compute
from infinishim.kernels.attention.hopper.layouts import ROWS
from infinishim.kernels.attention.hopper.load import load
from infinishim.kernels.attention.hopper.shared import allocate
from infinishim.kernels.attention.hopper.thin import compute_thin
from infinishim.kernels.attention.hopper.widen import widen
from infinishim.kernels.attention.notes import first_piece
from infinishim.kernels.attention.prefill.schedule import pieces_in
from infinishim.kernels.attention.prefill.tiles import UNSPECIALIZED

_SLOT_STRIDES = ("k_slot", "v_slot")
"""Compiled in, so that a thread reaches all keys of its run from one address."""
LINE = ("workers", "piece_tokens", "grain", "gap")
"""The parameters of work along the line: 0 for other work, and None if the kernel does no such work."""


@gluon.jit(do_not_specialize=[name for name in (*UNSPECIALIZED, *LINE) if name not in _SLOT_STRIDES])
def attend_hopper(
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
    k_scale: gl.tensor, k_scale_step: gl.tensor, v_scale: gl.tensor, v_scale_step: gl.tensor,
    workers: gl.tensor, piece_tokens: gl.tensor, grain: gl.tensor, gap: gl.tensor,
    most_units: gl.tensor, way: gl.tensor, leads: gl.tensor, scratch: gl.tensor,
    GROUP: gl.constexpr, KV_HEADS: gl.constexpr, PAGE: gl.constexpr, PACKED: gl.constexpr, D: gl.constexpr,
    DV: gl.constexpr, EARLY: gl.constexpr, WIDTH: gl.constexpr, KEYS: gl.constexpr, STAGES: gl.constexpr,
    BULK: gl.constexpr, STAGED: gl.constexpr, REGISTERS: gl.constexpr, TEAMS: gl.constexpr, INLETS: gl.constexpr,
    HELD: gl.constexpr, LEAN: gl.constexpr, HEIGHT: gl.constexpr, NEAR: gl.constexpr,
) -> None:  # fmt: skip
    CODE: gl.constexpr = k.dtype.element_ty
    shared = allocate(q.dtype.element_ty, CODE, TEAMS, STAGES, INLETS, KEYS, WIDTH, HEIGHT)
    cache: gl.constexpr = gl.pointer_type(shared.inlet.blocks.dtype)
    k, v = k.to(cache), v.to(cache)
    FLOORED: gl.constexpr = window_left is not None or leftpad is not None
    piece_rows = pieces_in(scratch, batch, most_units)
    if workers is not None:
        piece_rows = gl.where(workers > 0, first_piece(scratch, workers), piece_rows)
    _specialize(
        (
            shared, (q, q_seq, q_token, q_head), (k, k_page, k_slot, k_head), (v, v_page, v_slot, v_head),
            (cu_q, cu_q_step, batch, q_len),
            (kv_lens, kv_lens_step, cu_k, cu_k_step, leftpad, leftpad_step, kv_len, appended, capacity),
            (table, table_seq, table_step, batch_idx, batch_idx_step, pages), (window_left, window_right),
            (workers, piece_tokens, grain, gap), most_units, way, leads, scratch, GROUP, KV_HEADS, PAGE, PACKED, D,
            DV, NEAR, BULK, LEAN, EARLY,
        ),
        (
            shared, (out, out_seq, out_token, out_head), (lse, lse_seq, lse_token, lse_head),
            (window_left, window_right), (alibi, alibi_seq, alibi_step), (sinks, sinks_step),
            (scale, k_scale, k_scale_step, v_scale, v_scale_step), softcap, piece_rows,
            GROUP, GROUP * KV_HEADS, DV, FLOORED, CODE, (HELD, STAGED, LEAN),
        ),
        TEAMS, INLETS, REGISTERS,
    )  # fmt: skip


@gluon.jit
def _specialize(
    loading: gl.tuple, computing: gl.tuple, TEAMS: gl.constexpr, INLETS: gl.constexpr, REGISTERS: gl.constexpr
) -> None:
    """Start the warp groups. The loader goes first: only there do arguments stay in constant memory."""
    # Gluon cannot assign a tuple that holds None, so each list is spelled out in place.
    if loading[0].q.shape[1] < ROWS:
        gl.warp_specialize([(load, loading), (_thin_team, (computing,))], [4], [REGISTERS])
    elif TEAMS == 1:
        gl.warp_specialize([(load, loading), (_team, (0, computing)), (widen, (loading[0],))], [4, 4], [REGISTERS, 120])
    elif INLETS:
        gl.warp_specialize(
            [(load, loading), (_team, (0, computing)), (_team, (1, computing)), (widen, (loading[0],))],
            [4, 4, 4], [REGISTERS, REGISTERS, (512 - 2 * REGISTERS) // 16 * 8],
        )  # fmt: skip
    elif TEAMS == 3:
        gl.warp_specialize(
            [(load, loading), (_team, (0, computing)), (_team, (1, computing)), (_team, (2, computing))],
            [4, 4, 4], [REGISTERS, REGISTERS, REGISTERS],
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [(load, loading), (_team, (0, computing)), (_team, (1, computing))], [4, 4], [REGISTERS, REGISTERS]
        )


@gluon.jit
def _team(TEAM: gl.constexpr, computing: gl.tuple) -> None:
    compute(TEAM, *computing[:-2], *computing[-1])


@gluon.jit
def _thin_team(computing: gl.tuple) -> None:
    compute_thin(*computing[:-1])
