"""The prefill kernel for any device that runs Triton 3.1, and for every form of `AttentionProblem`."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import triton
import triton.language as tl

from infinishim.core.platform import Platform
from infinishim.kernels.attention.alternatives import with_alternatives
from infinishim.kernels.attention.common import (
    LOG2_E,
    LOWEST,
    cache_row,
    modify,
    page_of,
    product,
    sinks_of,
    slot_arguments,
    softmax_end,
    softmax_step,
    visible,
)
from infinishim.kernels.attention.pieces import row_at
from infinishim.kernels.attention.prefill.division import Shape
from infinishim.kernels.attention.prefill.launches import build_helpers, planned
from infinishim.kernels.attention.prefill.schedule import PLANNED, WHOLE, parts_of, pieces_in, read_unit
from infinishim.kernels.attention.prefill.tiles import SEARCH_WIDTH, UNSPECIALIZED, whole_unit
from infinishim.kernels.attention.prefill.wave import wave_unit
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.coding import decoded
from infinishim.kernels.early_launch import await_earlier_kernels, early_launch_options, release_later_kernels
from infinishim.kernels.launch import Launch, Steps, first_fitting, padded
from infinishim.kernels.profiles import profile_of

_LEAST = 16
"""The shortest side of a `tl.dot`."""
_WIDEST = 512
"""The most columns of a head in one tile."""


class Tiling(NamedTuple):
    """The shape of one program's work."""

    rows: int
    keys: int
    threads: int
    stages: int
    columns: int = _WIDEST
    registers: int = 0
    """A limit per thread, if not 0."""

    @property
    def residents(self) -> int:
        """About how many programs share a multiprocessor."""
        return max(1, 65536 // (self.registers or 256) // self.threads)


def prepare(op: AttentionProblem, platform: Platform) -> Steps:
    """The launches with the fastest tiling that fits the device."""
    return first_fitting(tilings(op, platform), lambda tiling: build(op, platform, tiling))


def tilings(op: AttentionProblem, platform: Platform) -> Iterator[Tiling]:
    """Tilings from the fastest to the smallest. Lengths play no part, so new ones compile nothing."""
    width = max(op.head_dim, op.value_dim)
    if not platform.is_accelerator:
        yield Tiling(64, 64, 128, 1)
        return
    if op.q.itemsize == 4:
        wanted = [Tiling(32, 32, 128, 2)] if width <= 128 else []
    elif width <= 128:
        wanted = [Tiling(128 if width <= 64 else 64, 64, 128, 3), Tiling(64, 32, 128, 3), Tiling(64, 32, 128, 2)]
    elif width <= 256:
        wanted = [Tiling(128, 64, 256, 3), Tiling(128, 64, 256, 2), Tiling(64, 32, 128, 2)]
    else:
        wanted = [Tiling(32, 32, 128, 2)]
    if (platform.vendor, platform.capability) == ("nvidia", (9, 0)) and op.k.itemsize == 2 and _is_plain(op):
        # Hopper multiplies from shared memory, which leaves the registers for twice the warps.
        wanted[:0] = {64: [Tiling(64, 64, 128, 3, registers=128)], 128: [Tiling(128, 64, 256, 2, registers=128)]}.get(
            width, []
        )
    for tiling in (*wanted, Tiling(16, 32, 128, 1), Tiling(16, 16, 128, 1, 256)):
        # The compiler has the last word. This estimate errs low, and only saves compiling hopeless tilings.
        d, dv = min(op.head_dim, tiling.columns), min(op.value_dim, tiling.columns)
        in_flight = min(tiling.stages, profile_of(platform).max_stages) - 1
        if (tiling.rows * d + tiling.keys * max(in_flight * (d + dv), d)) * op.q.itemsize <= platform.shared_memory:
            yield tiling
    yield Tiling(16, 16, 128, 1, 64)


def _is_plain(op: AttentionProblem) -> bool:
    """Whether scores are the products times a positive number."""
    return op.scale > 0 and not (op.softcap or op.alibi)


def build(op: AttentionProblem, platform: Platform, tiling: Tiling) -> Steps:
    """The launches with one tiling."""
    profile = profile_of(platform)
    # A key is cut into a power of two and a rest, so that 192 costs 128 + 64 and not 256.
    block_d = min(padded(op.head_dim, _LEAST), tiling.columns)
    if block_d > _LEAST and op.head_dim <= block_d * 3 // 4:
        block_d //= 2
    block_dv = min(padded(op.value_dim, _LEAST), tiling.columns)
    options = {"num_warps": profile.warps(tiling.threads), "num_stages": min(tiling.stages, profile.max_stages)}
    if tiling.registers:
        options["maxnreg"] = tiling.registers

    def attend(arguments: dict[str, Any]) -> Launch:
        return Launch(
            _prefill, (arguments["most_units"], triton.cdiv(op.value_dim, block_dv)), op.q.device,
            options=options | early_launch_options(platform), **slot_arguments(op, arguments),
            PLAIN=_is_plain(op), BLOCK_M=tiling.rows, BLOCK_N=tiling.keys, BLOCK_D=block_d,
            BLOCK_REST=min(padded(op.head_dim - block_d, _LEAST), block_d), BLOCK_DV=block_dv,
        )  # fmt: skip

    shape = Shape(tiling.rows, tiling.keys, (platform.multiprocessors or 2) * tiling.residents)
    return with_alternatives(
        op, partial(planned, op, platform, shape, attend), partial(build_helpers, op, platform, shape)
    )


@triton.jit
def _load(
    rows: tl.tensor, wanted: tl.tensor, step: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`WIDTH` columns from `start`, a multiple of it, of each row; zeros past `SIZE` or if not `wanted`."""
    columns = start + tl.arange(0, WIDTH)
    pointers = rows[:, None] + columns[None, :].to(tl.int64) * step
    if SIZE % WIDTH != 0:
        mask = (columns < SIZE)[None, :]
        if wanted is not None:
            mask = mask & wanted[:, None]
        tile = tl.load(pointers, mask=mask, other=0.0)
    elif wanted is not None:
        tile = tl.load(pointers, mask=wanted[:, None], other=0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def _pages(
    table: tl.tensor, table_step: tl.tensor, block: tl.tensor, end: tl.tensor, pages: tl.tensor,
    PAGE: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The page of each key of a block: one scalar if they must share it."""
    key = block * BLOCK_N
    if PAGE % BLOCK_N != 0:
        key += tl.arange(0, BLOCK_N)
    return page_of(table, table_step, key, key < end, pages, PAGE)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def _prefill(
    q: tl.tensor, q_seq: tl.tensor, q_token: tl.tensor, q_head: tl.tensor, q_dim: tl.tensor,
    out: tl.tensor, out_seq: tl.tensor, out_token: tl.tensor, out_head: tl.tensor, out_dim: tl.tensor,
    lse: tl.tensor, lse_seq: tl.tensor, lse_head: tl.tensor, lse_token: tl.tensor,
    cu_q: tl.tensor, cu_q_step: tl.tensor, batch: tl.tensor, q_len: tl.tensor,
    k: tl.tensor, k_page: tl.tensor, k_slot: tl.tensor, k_head: tl.tensor, k_dim: tl.tensor,
    v: tl.tensor, v_page: tl.tensor, v_slot: tl.tensor, v_head: tl.tensor, v_dim: tl.tensor,
    table: tl.tensor, table_seq: tl.tensor, table_step: tl.tensor,
    kv_lens: tl.tensor, kv_lens_step: tl.tensor, cu_k: tl.tensor, cu_k_step: tl.tensor,
    batch_idx: tl.tensor, batch_idx_step: tl.tensor,
    leftpad: tl.tensor, leftpad_step: tl.tensor, kv_len: tl.tensor, appended: tl.tensor, capacity: tl.tensor,
    pages: tl.tensor, scale: tl.tensor, softcap: tl.tensor, alibi: tl.tensor, alibi_seq: tl.tensor,
    alibi_step: tl.tensor, window_left: tl.tensor, window_right: tl.tensor, most_units: tl.tensor,
    way: tl.tensor, leads: tl.tensor, scratch: tl.tensor, sinks: tl.tensor, sinks_step: tl.tensor,
    k_scale: tl.tensor, k_scale_step: tl.tensor, v_scale: tl.tensor, v_scale_step: tl.tensor,
    K_SLOT: tl.constexpr, V_SLOT: tl.constexpr, PLAIN: tl.constexpr, EARLY: tl.constexpr,
    Q_UNIT: tl.constexpr, KV_UNIT: tl.constexpr, GROUP: tl.constexpr, KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr, PACKED: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, UPCAST: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_REST: tl.constexpr, BLOCK_DV: tl.constexpr,
) -> None:  # fmt: skip
    """One program answers one unit of work, for `BLOCK_DV` columns of the values."""
    await_earlier_kernels(EARLY)
    release_later_kernels(EARLY)
    header, _first_units, _first_tokens, _sequences, units = parts_of(scratch, batch)
    if way == PLANNED:
        busy, some_from, some_to, all_from, all_to, earliest, seq, start, count, kv_head, row, piece, stored, origin = (
            read_unit(header, units, tl.program_id(0))
        )
    elif way == WHOLE:
        busy, some_from, some_to, all_from, all_to, earliest, seq, start, count, kv_head, row, piece, stored, origin = (
            whole_unit(
                tl.program_id(0), most_units, leads, tl.arange(0, SEARCH_WIDTH), cu_q, cu_q_step, batch, q_len, kv_lens,
                kv_lens_step, cu_k, cu_k_step, leftpad, leftpad_step, kv_len, appended, capacity, window_left,
                window_right, GROUP, KV_HEADS, PACKED, BLOCK_M,
            )
        )  # fmt: skip
    else:
        busy, some_from, some_to, all_from, all_to, earliest, seq, start, count, kv_head, row, piece, stored, origin = (
            wave_unit(
                units, tl.program_id(0), most_units, tl.arange(0, SEARCH_WIDTH), cu_q, cu_q_step, batch, q_len, kv_lens,
                kv_lens_step, cu_k, cu_k_step, leftpad, leftpad_step, kv_len, appended, capacity, window_left,
                window_right, GROUP, KV_HEADS, PACKED, BLOCK_M, BLOCK_N,
            )
        )  # fmt: skip
    if not busy:
        return

    rows = row + tl.arange(0, BLOCK_M)
    real = rows < count * GROUP
    position = earliest + rows // GROUP
    token = (start + rows // GROUP).to(tl.int64)
    head = (kv_head * GROUP + rows % GROUP).to(tl.int64)
    seq = seq.to(tl.int64)
    q_rows = q + (seq * q_seq + token * q_token + head * q_head) * Q_UNIT
    queries = _load(q_rows, real, q_dim, 0, BLOCK_D, D)
    slopes = None
    if alibi is not None:
        slopes = tl.load(alibi + seq * alibi_seq + head * alibi_step)[:, None]

    if k_scale is not None:
        scale *= tl.load(k_scale + kv_head * k_scale_step)
    factor = scale * LOG2_E if PLAIN else 1.0

    if k_slot is None:
        k_slot, v_slot = K_SLOT, V_SLOT
    k += (origin.to(tl.int64) * k_slot + kv_head.to(tl.int64) * k_head) * KV_UNIT
    v += (origin.to(tl.int64) * v_slot + kv_head.to(tl.int64) * v_head) * KV_UNIT
    if table is None:
        page = cache_row(seq, batch_idx, batch_idx_step, pages)
    else:
        table += seq * table_seq
    column = tl.program_id(1) * BLOCK_DV

    # Blocks that every row sees whole need no mask. The others, before and behind them, go second.
    edge_from = some_from // BLOCK_N
    edge_to = tl.cdiv(some_to, BLOCK_N)
    whole_from = tl.minimum(tl.cdiv(all_from, BLOCK_N), edge_to)
    whole = tl.maximum(all_to // BLOCK_N - whole_from, 0)

    within = tl.arange(0, BLOCK_N)
    acc = tl.zeros([BLOCK_M, BLOCK_DV], tl.float32)
    top = tl.full([BLOCK_M], LOWEST, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    if table is not None:
        # Pages are looked up a block early, which leaves the whole pipeline to the loads of K and V.
        upcoming = _pages(table, table_step, whole_from, some_to, pages, PAGE, BLOCK_N)
    for EDGE in tl.static_range(2):
        for step in range(edge_from if EDGE else whole_from, edge_to - whole if EDGE else whole_from + whole):
            block = tl.where(step < whole_from, step, step + whole) if EDGE else step
            keys = block * BLOCK_N + within
            held = (keys >= some_from) & (keys < some_to)
            wanted = held if EDGE else None
            if table is None:
                found, base, slot = page, block * BLOCK_N, within
            else:
                if EDGE:
                    found = _pages(table, table_step, block, some_to, pages, PAGE, BLOCK_N)
                else:
                    found = upcoming
                    upcoming = _pages(table, table_step, block + 1, some_to, pages, PAGE, BLOCK_N)
                if PAGE % BLOCK_N == 0:
                    base, slot = block * BLOCK_N % PAGE, within
                elif BLOCK_N % PAGE == 0:
                    base, slot = 0, within % PAGE
                else:
                    base, slot = 0, keys % PAGE
            base, slot = tl.cast(base, tl.int64), slot.to(tl.int64)
            k_rows = k + (found * k_page + base * k_slot) * KV_UNIT + slot * k_slot * KV_UNIT
            v_rows = v + (found * v_page + base * v_slot) * KV_UNIT + slot * v_slot * KV_UNIT

            k_tile = decoded(_load(k_rows, wanted, k_dim, 0, BLOCK_D, D), queries.dtype)
            scores = product(queries, tl.trans(k_tile), tl.zeros([BLOCK_M, BLOCK_N], tl.float32), UPCAST)
            if D > BLOCK_D:
                for rest in range(BLOCK_D, D, BLOCK_REST):
                    left = _load(q_rows, real, q_dim, rest, BLOCK_REST, D)
                    right = decoded(_load(k_rows, wanted, k_dim, rest, BLOCK_REST, D), queries.dtype)
                    scores = product(left, tl.trans(right), scores, UPCAST)
            ahead = keys[None, :] - position[:, None]
            if not PLAIN:
                scores = modify(scores, ahead, scale, softcap, slopes)
            if EDGE:
                scores = tl.where(visible(held[None, :], ahead, window_left, window_right), scores, -float("inf"))
            values = decoded(_load(v_rows, wanted, v_dim, column, BLOCK_DV, DV), queries.dtype)
            weights, decay, top, total = softmax_step(scores, factor, top, total)
            acc = product(weights, values, acc * decay, UPCAST)

    sink = None
    if sinks is not None:
        sink = sinks_of(sinks, sinks_step, head, real & (piece == 0))
    if v_scale is not None:
        acc *= tl.load(v_scale + kv_head * v_scale_step)
    acc, log_sum = softmax_end(acc, top, total, sink)
    columns = column + tl.arange(0, BLOCK_DV)
    written = real[:, None] & (columns < DV)[None, :]
    if stored >= 0:
        piece_rows = pieces_in(scratch, batch, most_units)
        stored_rows = row_at(piece_rows, (token - start + stored) * (KV_HEADS * GROUP) + head, DV)
        tl.store(stored_rows[:, None] + columns[None, :], acc, mask=written)
        tl.store(stored_rows + DV, log_sum, mask=real & (column == 0))
    else:
        out_rows = out + (seq * out_seq + token * out_token + head * out_head) * Q_UNIT
        tl.store(out_rows[:, None] + columns[None, :].to(tl.int64) * out_dim, acc.to(out.dtype.element_ty), written)
        if lse is not None:
            tl.store(lse + seq * lse_seq + head * lse_head + token * lse_token, log_sum, mask=real & (column == 0))
