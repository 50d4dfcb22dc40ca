"""The prefill kernel for Hopper GPUs, in Gluon.

One program stays on each multiprocessor and draws tiles from a counter. One warp group finds them and loads
their inputs, while two others compute.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from infinishim.core.platform import Platform
from infinishim.core.specs import TensorSpec
from infinishim.core.views import Runner
from infinishim.kernels.attention.prefill.hopper.compute import compute
from infinishim.kernels.attention.prefill.hopper.load import RUN, load
from infinishim.kernels.attention.prefill.hopper.shared import ROWS, TEAMS, THREADS, UNIT, allocate
from infinishim.kernels.attention.prefill.tiles import UNSPECIALIZED, tile_arguments
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.launch import Launch, padded
from infinishim.kernels.scratch import scratch_spec, with_scratch

_WIDEST = 128
_STAGES = gl.constexpr(6)
"""Blocks in the ring. With the queries, they fill a multiprocessor's shared memory."""
_REGISTERS = 168
"""Per thread at launch: all that there are for three warp groups."""
_TEAM_REGISTERS = gl.constexpr(216)
"""Per computing thread, once the loader has given up what it does not need."""
_SLOT_STRIDES = ("k_slot", "v_slot")
"""Compiled in, so that a thread reaches all keys of its run from one address."""


def accepts(op: AttentionProblem) -> bool:
    """Whether `op` is the common case: 16-bit heads of at most 128 elements, in aligned rows."""
    return (
        not triton.knobs.runtime.interpret
        and op.q.itemsize == 2
        and all(0 < size <= _WIDEST and size % UNIT.value == 0 for size in (op.head_dim, op.value_dim))
        and all(spec.is_aligned and spec.last_is_dense for spec in (op.q, op.k, op.v, op.out))
        and _has_steady_slots(op.k)
        and _has_steady_slots(op.v)
        and (op.page_size or 0) % RUN.value == 0
        and op.scale > 0
        # Offsets into these have 32 bits. They count 16 bytes each, and for lse 4.
        and max(op.q.extent, op.out.extent) < 2**35
        and (op.lse is None or op.lse.extent < 2**33)
    )


def _has_steady_slots(cache: TensorSpec) -> bool:
    """Whether slots lie inside pages or rows. If not, their stride follows the batch or the pool's size."""
    return cache.ndim == 3 or cache.strides[1] <= cache.strides[0]


def prepare(op: AttentionProblem, platform: Platform, skip_short: int = 0) -> Runner:
    """The launch for an `op` that `accepts` has passed."""
    arguments = tile_arguments(op, TEAMS.value * ROWS.value, skip_short)
    programs = min(arguments["work_count"], platform.multiprocessors)
    width = padded(max(op.head_dim, op.value_dim), 64)
    # With a program for each tile nobody draws from the counter, and `out` stands in for it. The counter's
    # 4 bytes have the dtype of `out` so that both cases are one compiled kernel.
    counter = op.out
    if arguments["work_count"] > programs:
        counter = scratch_spec((2,), op.out.dtype, op.out.device, op.tensors)
    launch = Launch(
        _prefill_hopper,
        (programs,),
        op.q.device,
        options={"num_warps": THREADS.value // 32, "maxnreg": _REGISTERS},
        **{name: value for name, value in arguments.items() if name in _prefill_hopper.arg_names},
        counter=counter,
        WIDTH=width,
        KEYS=THREADS.value * RUN.value * UNIT.value // width,  # One run for each loading thread.
    )
    return launch if counter is op.out else with_scratch(counter, lambda args: args[-1].zero_(), launch)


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
    alibi_step: gl.tensor, window_left: gl.tensor, window_right: gl.tensor, work_count: gl.tensor,
    skip_short: gl.tensor, counter: gl.tensor,
    GROUP: gl.constexpr, KV_HEADS: gl.constexpr, PAGE: gl.constexpr, PACKED: gl.constexpr, D: gl.constexpr,
    DV: gl.constexpr, CACHED_KEYS: gl.constexpr, WIDTH: gl.constexpr, KEYS: gl.constexpr,
) -> None:  # fmt: skip
    shared = allocate(q.dtype.element_ty, _STAGES, KEYS, WIDTH)
    FLOORED: gl.constexpr = window_left is not None or leftpad is not None
    # The loader goes first: only there do arguments stay in constant memory, where they cost no registers.
    # Gluon cannot assign a tuple that holds None, so the tuples are spelled out in place.
    gl.warp_specialize(
        [
            (load, (
                shared, (q, q_seq, q_token, q_head), (k, k_page, k_slot, k_head), (v, v_page, v_slot, v_head),
                (cu_q, cu_q_step, batch, q_len),
                (kv_lens, kv_lens_step, cu_k, cu_k_step, leftpad, leftpad_step, kv_len, appended, capacity),
                (table, table_seq, table_step), (batch_idx, batch_idx_step), pages, (window_left, window_right),
                work_count, skip_short, counter, GROUP, KV_HEADS, PAGE, PACKED, D, DV, CACHED_KEYS,
            )),
            (compute, (
                0, shared, (out, out_seq, out_token, out_head), (lse, lse_seq, lse_token, lse_head),
                (window_left, window_right), (alibi, alibi_seq, alibi_step), scale, softcap, GROUP, DV, FLOORED,
            )),
            (compute, (
                1, shared, (out, out_seq, out_token, out_head), (lse, lse_seq, lse_token, lse_head),
                (window_left, window_right), (alibi, alibi_seq, alibi_step), scale, softcap, GROUP, DV, FLOORED,
            )),
        ],
        [4, 4],
        [_TEAM_REGISTERS, _TEAM_REGISTERS],
    )  # fmt: skip
