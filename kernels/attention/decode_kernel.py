"""The decode kernel: attention of a few queries per sequence, with the keys shared out evenly.

An item is up to `span` queries of one sequence. The key tiles of all items are laid end to end, and each
worker takes an equal stretch of that line, which it finds from the lengths on the device. A worker is
one program per KV head. It writes a whole item straight to `out`, and a piece of one to scratch.
"""

import triton
import triton.language as tl

from .common import (
    LOWEST,
    UNSPECIALIZED,
    cache_row,
    key_range,
    load_rows,
    modify,
    page_of,
    product,
    query_range,
    softmax_end,
    softmax_step,
    store_rows,
    visible,
)
from .decode_merge import await_earlier_kernels, piece_rows, release_later_kernels, write_note

_SCAN = tl.constexpr(128)
"""Sequences whose lengths are read at once."""


@triton.jit
def _measure(
    seq: tl.tensor, cu_q: tl.tensor, cu_q_step: tl.tensor, q_len: tl.tensor, kv_lens: tl.tensor,
    kv_lens_step: tl.tensor, cu_k: tl.tensor, cu_k_step: tl.tensor, leftpad: tl.tensor, leftpad_step: tl.tensor,
    kv_len: tl.tensor, appended: tl.tensor, capacity: tl.tensor, window_left: tl.tensor, span: tl.tensor,
    grain: tl.tensor, PACKED: tl.constexpr,
) -> tuple:  # fmt: skip
    """A sequence's queries, the keys that any of them sees, and the length on the line of one item and all.

    The line counts in steps of `2 ** grain` keys. An empty sequence takes one step, so that it is visited.
    """
    q_start, q_count = query_range(seq, cu_q, cu_q_step, q_len)
    origin, first, end = key_range(
        seq, kv_lens, kv_lens_step, cu_k, cu_k_step, leftpad, leftpad_step, kv_len, appended, capacity, PACKED
    )
    if window_left is not None:
        first = tl.maximum(first, tl.maximum(end - q_count, 0) - window_left)
    first = tl.where(q_count > 0, first, end)
    steps = tl.where(first < end, ((end - 1) >> grain) - (first >> grain) + 1, 1)
    items = (tl.maximum(q_count, 1) - 1) // span + 1
    return q_start, q_count, origin, first, end, steps, steps.to(tl.int64) * items


@triton.jit(do_not_specialize=(*UNSPECIALIZED, "span", "grain", "note_per_seq"))
def attend_stretch(
    q: tl.tensor, q_seq: tl.tensor, q_token: tl.tensor, q_head: tl.tensor, q_dim: tl.tensor,
    out: tl.tensor, out_seq: tl.tensor, out_token: tl.tensor, out_head: tl.tensor, out_dim: tl.tensor,
    lse: tl.tensor, lse_seq: tl.tensor, lse_head: tl.tensor, lse_token: tl.tensor,
    cu_q: tl.tensor, cu_q_step: tl.tensor, batch: tl.tensor, q_len: tl.tensor,
    k: tl.tensor, k_page: tl.tensor, k_slot: tl.tensor, k_head: tl.tensor, k_dim: tl.tensor,
    v: tl.tensor, v_page: tl.tensor, v_slot: tl.tensor, v_head: tl.tensor, v_dim: tl.tensor,
    table: tl.tensor, table_seq: tl.tensor, table_step: tl.tensor, kv_lens: tl.tensor, kv_lens_step: tl.tensor,
    cu_k: tl.tensor, cu_k_step: tl.tensor, batch_idx: tl.tensor, batch_idx_step: tl.tensor,
    leftpad: tl.tensor, leftpad_step: tl.tensor, kv_len: tl.tensor, appended: tl.tensor, capacity: tl.tensor,
    pages: tl.tensor, scale: tl.tensor, softcap: tl.tensor, alibi: tl.tensor, alibi_seq: tl.tensor,
    alibi_step: tl.tensor, window_left: tl.tensor, window_right: tl.tensor,
    scratch: tl.tensor, span: tl.tensor, grain: tl.tensor, note_per_seq: tl.tensor,
    Q_UNIT: tl.constexpr, KV_UNIT: tl.constexpr, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr,
    DV: tl.constexpr, PAGE: tl.constexpr, PACKED: tl.constexpr, UPCAST: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_REST: tl.constexpr, BLOCK_DV: tl.constexpr,
    OVERLAP: tl.constexpr, X_AHEAD: tl.constexpr, X_LATE: tl.constexpr,
) -> None:  # fmt: skip
    await_earlier_kernels(OVERLAP)
    if not X_LATE:
        release_later_kernels(OVERLAP)
    lane, worker, workers = tl.program_id(0), tl.program_id(1), tl.num_programs(1)

    # Measure the line, then find the sequence in which this worker's stretch begins.
    lengths = tl.zeros([_SCAN], tl.int64)
    for scanned in tl.range(0, batch, _SCAN, num_stages=1):
        seqs = scanned + tl.arange(0, _SCAN)
        _, _, _, _, _, _, length = _measure(
            tl.minimum(seqs, batch - 1), cu_q, cu_q_step, q_len, kv_lens, kv_lens_step, cu_k, cu_k_step,
            leftpad, leftpad_step, kv_len, appended, capacity, window_left, span, grain, PACKED,
        )  # fmt: skip
        lengths += tl.where(seqs < batch, length, 0)
    line = tl.sum(lengths)
    share = (line + workers - 1) // workers
    at = worker * share
    stop = tl.minimum(at + share, line)
    seq, seq_at, searching = worker * 0, at * 0, (at < stop) & (batch > 1)
    while searching:
        candidates = seq + tl.arange(0, _SCAN)
        _, _, _, _, _, _, length = _measure(
            tl.minimum(candidates, batch - 1), cu_q, cu_q_step, q_len, kv_lens, kv_lens_step, cu_k, cu_k_step,
            leftpad, leftpad_step, kv_len, appended, capacity, window_left, span, grain, PACKED,
        )  # fmt: skip
        passed = seq_at + tl.cumsum(length, 0) <= at
        count = tl.sum(passed.to(tl.int32))
        seq += count
        seq_at += tl.sum(tl.where(passed, length, 0))
        searching = count == _SCAN

    # A tile's rows are the heads of one group, token after token. A group too large for it takes more lanes.
    kv_head = (lane % KV_HEADS).to(tl.int64)
    rows = lane // KV_HEADS * BLOCK_M + tl.arange(0, BLOCK_M)
    tokens, heads = rows // GROUP, kv_head * GROUP + rows % GROUP
    write_note(scratch, worker, 0, 0, 0, 0, 0, (lane == 0) & (note_per_seq == 0))

    while at < stop:
        q_start, q_count, origin, first, end, steps, seq_length = _measure(
            seq, cu_q, cu_q_step, q_len, kv_lens, kv_lens_step, cu_k, cu_k_step,
            leftpad, leftpad_step, kv_len, appended, capacity, window_left, span, grain, PACKED,
        )  # fmt: skip
        item = ((at - seq_at) // steps).to(tl.int32)
        item_at = seq_at + item.to(tl.int64) * steps
        until = tl.minimum(item_at + steps, stop)
        low = tl.maximum(first, ((first >> grain) + (at - item_at).to(tl.int32)) << grain)
        high = tl.minimum(end, ((first >> grain) + (until - item_at)) << grain).to(tl.int32)

        queries = item * span + tokens
        live = (tokens < span) & (queries < q_count)
        positions = queries + (end - q_count)
        wide_seq, q_at = seq.to(tl.int64), (q_start + queries).to(tl.int64)
        q_rows = q + (wide_seq * q_seq + q_at * q_token + heads * q_head) * Q_UNIT
        q_tile = load_rows(q_rows, live, q_dim, 0, BLOCK_D, D)
        if BLOCK_REST:
            q_rest = load_rows(q_rows, live, q_dim, BLOCK_D, BLOCK_REST, D)
        slopes = None
        if alibi is not None:
            slopes = tl.load(alibi + wide_seq * alibi_seq + heads * alibi_step, mask=live, other=0.0)[:, None]

        top = tl.full([BLOCK_M], LOWEST, tl.float32)
        total = tl.zeros([BLOCK_M], tl.float32)
        acc = tl.zeros([BLOCK_M, BLOCK_DV], tl.float32)
        within = tl.arange(0, BLOCK_N)
        begin = low // BLOCK_N * BLOCK_N
        if table is None:
            page = cache_row(seq, batch_idx, batch_idx_step, pages)
        else:
            table_row = table + wide_seq * table_seq
            probe = worker * 0 if PAGE % BLOCK_N == 0 else within
            if X_AHEAD:
                coming = page_of(table_row, table_step, begin + probe, begin + probe < high, pages, PAGE)
        for tile in range(begin, high, BLOCK_N):
            keys = tile + within
            held = (keys >= low) & (keys < high)
            if table is None:
                base, slots = origin + tile, within
            else:
                if X_AHEAD:
                    page = coming
                    following = tile + BLOCK_N + probe
                    coming = page_of(table_row, table_step, following, following < high, pages, PAGE)
                else:
                    page = page_of(table_row, table_step, tile + probe, tile + probe < high, pages, PAGE)
                if PAGE % BLOCK_N == 0:
                    base, slots = tile % PAGE, within
                elif BLOCK_N % PAGE == 0:
                    base, slots = 0, within % PAGE
                else:
                    base, slots = 0, keys % PAGE
            base, slots = tl.cast(base, tl.int64), slots.to(tl.int64)
            k_rows = (
                k + (kv_head * k_head + slots * k_slot) * KV_UNIT + (page * k_page + base * k_slot) * KV_UNIT
            )
            v_rows = (
                v + (kv_head * v_head + slots * v_slot) * KV_UNIT + (page * v_page + base * v_slot) * KV_UNIT
            )
            products = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
            products = product(
                q_tile, tl.trans(load_rows(k_rows, held, k_dim, 0, BLOCK_D, D)), products, UPCAST
            )
            if BLOCK_REST:
                k_rest = load_rows(k_rows, held, k_dim, BLOCK_D, BLOCK_REST, D)
                products = product(q_rest, tl.trans(k_rest), products, UPCAST)
            ahead = keys[None, :] - positions[:, None]
            scores = modify(products, ahead, scale, softcap, slopes)
            scores = tl.where(visible(held[None, :], ahead, window_left, window_right), scores, float("-inf"))
            values = load_rows(v_rows, held, v_dim, 0, BLOCK_DV, DV)
            acc, top, total = softmax_step(scores, values, acc, top, total, UPCAST)
        result, log_sum = softmax_end(acc, top, total)

        if until - at == steps:
            out_rows = out + (wide_seq * out_seq + q_at * out_token + heads * out_head) * Q_UNIT
            store_rows(out_rows, live, out_dim, result, DV)
            if lse is not None:
                tl.store(lse + wide_seq * lse_seq + heads * lse_head + q_at * lse_token, log_sum, mask=live)
        else:
            piece = piece_rows(
                scratch, workers, worker, at == item_at, tokens, heads, span, KV_HEADS * GROUP, DV
            )
            store_rows(piece, live, 1, result, DV)
            tl.store(piece + DV, log_sum, mask=live)
        write_note(
            scratch, tl.where(note_per_seq != 0, seq, worker), (item_at + steps - 1) // share - worker + 1, worker,
            seq, q_start + item * span, q_count - item * span, (lane == 0) & (at == item_at),
        )  # fmt: skip

        at = until
        finished = at == seq_at + seq_length
        seq, seq_at = seq + finished.to(tl.int32), tl.where(finished, at, seq_at)
    if X_LATE:
        release_later_kernels(OVERLAP)
