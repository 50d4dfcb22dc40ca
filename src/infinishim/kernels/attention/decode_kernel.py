"""The portable decode kernel: attention of a few queries per sequence, over an equal share of all keys.

A worker is one program per lane, and a lane is a KV head; a group too large for one tile takes several.
A worker writes a whole item straight to `out`, and a piece of one to scratch.
"""

import triton
import triton.language as tl

from infinishim.kernels.attention.common import (
    LOWEST,
    UNSPECIALIZED,
    cache_row,
    clamp,
    load_rows,
    modify,
    product,
    sinks_of,
    softmax_end,
    softmax_step,
    store_rows,
    visible,
)
from infinishim.kernels.attention.decode_line import (
    SCAN,
    find_item,
    find_stretch,
    key_at,
    measure,
    move_on,
    note_item,
    piece_rows,
)
from infinishim.kernels.attention.notes import clear_note
from infinishim.kernels.coding import decoded, decoded_keys, decoded_pairs, float16_scale
from infinishim.kernels.early_launch import await_earlier_kernels, release_later_kernels


@triton.jit
def _table_entry(
    table_row: tl.tensor, table_step: tl.tensor, key: tl.tensor, high: tl.tensor, PAGE: tl.constexpr
) -> tl.tensor:
    """What the table holds for each `key` below `high`. Unsigned, the division is often a single shift."""
    column = key.to(tl.uint32) // tl.cast(PAGE, tl.uint32)
    return tl.load(table_row + column.to(tl.int64) * table_step, mask=key < high, other=0)


@triton.jit(do_not_specialize=(*UNSPECIALIZED, "piece_tokens", "grain", "gap"))
def attend_stretch(
    q: tl.tensor, q_seq: tl.tensor, q_token: tl.tensor, q_head: tl.tensor, q_dim: tl.tensor,
    out: tl.tensor, out_seq: tl.tensor, out_token: tl.tensor, out_head: tl.tensor, out_dim: tl.tensor,
    lse: tl.tensor, lse_seq: tl.tensor, lse_head: tl.tensor, lse_token: tl.tensor,
    cu_q: tl.tensor, cu_q_step: tl.tensor, batch: tl.tensor, q_len: tl.tensor,
    k: tl.tensor, k_page: tl.tensor, k_slot: tl.tensor, k_head: tl.tensor, k_dim: tl.tensor,
    v: tl.tensor, v_page: tl.tensor, v_slot: tl.tensor, v_head: tl.tensor, v_dim: tl.tensor,
    table: tl.tensor, table_seq: tl.tensor, table_step: tl.tensor, pages: tl.tensor, capacity: tl.tensor,
    kv_lens: tl.tensor, kv_lens_step: tl.tensor, cu_k: tl.tensor, cu_k_step: tl.tensor, kv_len: tl.tensor,
    batch_idx: tl.tensor, batch_idx_step: tl.tensor, leftpad: tl.tensor, leftpad_step: tl.tensor,
    appended: tl.tensor, scale: tl.tensor, softcap: tl.tensor, window_left: tl.tensor,
    window_right: tl.tensor, alibi: tl.tensor, alibi_seq: tl.tensor, alibi_step: tl.tensor,
    sinks: tl.tensor, sinks_step: tl.tensor,
    k_scale: tl.tensor, k_scale_step: tl.tensor, v_scale: tl.tensor, v_scale_step: tl.tensor,
    scratch: tl.tensor, piece_tokens: tl.tensor, grain: tl.tensor, gap: tl.tensor,
    Q_UNIT: tl.constexpr, KV_UNIT: tl.constexpr, K_SLOT: tl.constexpr, V_SLOT: tl.constexpr,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, PAGE: tl.constexpr,
    PACKED: tl.constexpr, UPCAST: tl.constexpr, SPAN: tl.constexpr, EARLY: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_REST: tl.constexpr,
    BLOCK_DV: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    lane, worker, workers = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    kv_head = (lane % KV_HEADS).to(tl.int64)
    k_lane, v_lane = k + kv_head * k_head * KV_UNIT, v + kv_head * v_head * KV_UNIT
    if k_slot is None:
        k_slot, v_slot = K_SLOT, V_SLOT
    within = tl.arange(0, BLOCK_N)

    await_earlier_kernels(EARLY)
    release_later_kernels(EARLY)
    share, at, stop, seq, seq_at = find_stretch(
        tl.arange(0, SCAN), worker, workers, batch, gap, cu_q, cu_q_step, q_len, kv_lens, kv_lens_step, cu_k,
        cu_k_step, leftpad, leftpad_step, kv_len, appended, capacity, window_left, grain, SPAN, PACKED,
    )  # fmt: skip

    # A tile's rows are the heads of one group, token after token.
    rows = lane // KV_HEADS * BLOCK_M + tl.arange(0, BLOCK_M)
    tokens, heads = rows // GROUP, kv_head * GROUP + rows % GROUP
    if lane == 0:
        clear_note(scratch, worker)

    while at < stop:
        q_start, q_count, origin, first, end, steps, seq_steps = measure(
            seq, cu_q, cu_q_step, q_len, kv_lens, kv_lens_step, cu_k, cu_k_step, leftpad,
            leftpad_step, kv_len, appended, capacity, window_left, grain, gap, SPAN, PACKED,
        )  # fmt: skip
        item, item_at, until = find_item(at, stop, seq, seq_at, steps, seq_steps)
        low = tl.maximum(key_at(first, at - item_at, grain), first)
        begin = low & -BLOCK_N
        high = tl.minimum(key_at(first, until - item_at, grain), end)

        wide_seq = seq.to(tl.int64)
        if table is None:
            page = cache_row(seq, batch_idx, batch_idx_step, pages)
        else:
            table_row = table + wide_seq * table_seq
            probe = seq * 0 if PAGE % BLOCK_N == 0 else within
            entry = _table_entry(table_row, table_step, begin + probe, high, PAGE)
        queries = item * SPAN + tokens
        live = (tokens < SPAN) & (queries < q_count)
        positions, q_at = queries + (end - q_count), (q_start + queries).to(tl.int64)
        q_rows = q + (wide_seq * q_seq + q_at * q_token + heads * q_head) * Q_UNIT
        q_tile = load_rows(q_rows, live, q_dim, 0, BLOCK_D, D)
        if BLOCK_REST:
            q_rest = load_rows(q_rows, live, q_dim, BLOCK_D, BLOCK_REST, D)
        row_scale = scale
        if k_scale is not None:
            row_scale = scale * tl.load(k_scale + kv_head * k_scale_step)
            if q.dtype.element_ty == tl.bfloat16:
                # 8 bits become float16 for far less than bfloat16, so the queries do too, scaled to fit.
                peak = tl.max(tl.abs(q_tile.to(tl.float32)), 1)
                if BLOCK_REST:
                    peak = tl.maximum(peak, tl.max(tl.abs(q_rest.to(tl.float32)), 1))
                unit = float16_scale(peak)[:, None]
                q_tile, row_scale = (q_tile.to(tl.float32) * (1 / unit)).to(tl.float16), row_scale * unit
                if BLOCK_REST:
                    q_rest = (q_rest.to(tl.float32) * (1 / unit)).to(tl.float16)
        slopes = None
        if alibi is not None:
            slopes = tl.load(alibi + wide_seq * alibi_seq + heads * alibi_step, mask=live, other=0.0)[:, None]

        top = tl.full([BLOCK_M], LOWEST, tl.float32)
        totals = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        acc = tl.zeros([BLOCK_M, BLOCK_DV // 2 if PTX else BLOCK_DV], tl.float32)
        odd_acc = tl.zeros_like(acc)
        for tile in range(begin, high, BLOCK_N):
            held = (within >= low - tile) & (within < high - tile)
            if table is None:
                base, slots = origin + tile, within
            else:
                # Entries are read a tile ahead and clamped on use, so that no load of K waits for one.
                page = clamp(entry, 0, pages - 1).to(tl.int64)
                entry = _table_entry(table_row, table_step, tile + BLOCK_N + probe, high, PAGE)
                if PAGE % BLOCK_N == 0:
                    base, slots = tile % PAGE, within
                elif BLOCK_N % PAGE == 0:
                    base, slots = 0, within % PAGE
                else:
                    base, slots = 0, (tile + within) % PAGE
            base, slots = tl.cast(base, tl.int64), slots.to(tl.int64)
            k_rows = k_lane + (page * k_page + base * k_slot) * KV_UNIT + slots * k_slot * KV_UNIT
            v_rows = v_lane + (page * v_page + base * v_slot) * KV_UNIT + slots * v_slot * KV_UNIT

            k_tile = decoded_keys(load_rows(k_rows, held, k_dim, 0, BLOCK_D, D), q_tile.dtype, PTX)
            products = product(q_tile, tl.trans(k_tile), tl.zeros([BLOCK_M, BLOCK_N], tl.float32), UPCAST)
            if BLOCK_REST:
                k_rest = decoded_keys(load_rows(k_rows, held, k_dim, BLOCK_D, BLOCK_REST, D), q_tile.dtype, PTX)
                products = product(q_rest, tl.trans(k_rest), products, UPCAST)
            ahead = (tile + within)[None, :] - positions[:, None]
            scores = modify(products, ahead, row_scale, softcap, slopes)
            scores = tl.where(visible(held[None, :], ahead, window_left, window_right), scores, float("-inf"))
            if PTX:
                # The hardware transposes only elements of 16 bits on their way to a product.
                pairs = load_rows(v_rows.to(tl.pointer_type(tl.uint16)), held, 1, 0, BLOCK_DV // 2, DV // 2)
                values, odd_values = decoded_pairs(pairs, v.dtype.element_ty)
            else:
                values = decoded(load_rows(v_rows, held, v_dim, 0, BLOCK_DV, DV), q_tile.dtype)
            weights, decay, top, totals = softmax_step(scores, 1.0, top, totals)
            acc = product(weights, values, acc * decay, UPCAST)
            if PTX:
                odd_acc = product(weights, odd_values, odd_acc * decay, UPCAST)

        if PTX:
            acc = tl.interleave(acc, odd_acc)
        opens = at == item_at
        sink = None
        if sinks is not None:
            sink = sinks_of(sinks, sinks_step, heads, live & opens)
        if v_scale is not None:
            acc *= tl.load(v_scale + kv_head * v_scale_step)
        result, log_sum = softmax_end(acc, top, tl.sum(totals, 1), sink)
        if until - at == steps:
            out_rows = out + (wide_seq * out_seq + q_at * out_token + heads * out_head) * Q_UNIT
            store_rows(out_rows, live, out_dim, result, DV)
            if lse is not None:
                tl.store(lse + wide_seq * lse_seq + heads * lse_head + q_at * lse_token, log_sum, mask=live)
        else:
            piece = piece_rows(scratch, workers, worker, opens, tokens, heads, piece_tokens, KV_HEADS * GROUP, DV)
            store_rows(piece, live, 1, result, DV)
            tl.store(piece + DV, log_sum, mask=live)
        if (at > item_at) & (lane == 0):
            done = item * SPAN
            note_item(scratch, worker, share, item_at, steps, piece_tokens, seq, q_start + done, q_count - done)

        at, seq, seq_at = move_on(until, seq, seq_at, seq_steps, gap)
