"""The kernel that plans a prefill on the device: how finely each sequence's keys are split, and what runs first.

It estimates, for each of some limits on a piece's keys, when the last worker would finish, and takes the best limit
whose pieces fit the scratch. It then lists the sequences, ending with those whose last units are shortest, as a
prompt's are. Every program does all that, with the same result, and then lists its share of the units.
"""

import triton
import triton.language as tl

from infinishim.kernels.attention.common import UNSPECIALIZED, clamp
from infinishim.kernels.attention.prefill.schedule import MERGED, RECORD, TAKEN, UNITS, parts_of, read_sequence
from infinishim.kernels.attention.prefill.tiles import find_tile, piece_keys, pieces_for, ranges_of, sizes_of, tile_keys
from infinishim.kernels.early_launch import await_earlier_kernels, release_later_kernels

LEAST_KEYS = tl.constexpr(256)
"""The lowest limit on a piece's keys."""
INVARIANT_KEYS, INVARIANT_PIECES = tl.constexpr(1024), tl.constexpr(16)
"""Under `batch_invariant` only a lone query is split, by its own length: into this many pieces at most."""

_UNIT_COST = tl.constexpr(224.0)
"""Starting and ending a unit takes about as long as this many keys."""
_PIECE_COST = tl.constexpr(256.0)
"""And writing a piece of a full tile."""
_MERGE_COST = tl.constexpr(600.0)
"""And merging one such piece for each worker, which nothing overlaps."""
_LIMITS = tl.constexpr(32)
_SIZES = ("workers", "slots", "spare_units", "piece_tokens", "group", "kv_heads", "rows", "block_keys", "cached_keys")


@triton.jit
def _chosen_pieces(count: tl.tensor, most: tl.tensor, per_key: tl.tensor, INVARIANT: tl.constexpr) -> tl.tensor:
    if INVARIANT:
        pieces = tl.where(count == 1, tl.minimum(pieces_for(most, 0.9999 / INVARIANT_KEYS), INVARIANT_PIECES), 1)
    else:
        pieces = pieces_for(most, per_key)
    return pieces


@triton.jit
def _plan(
    scratch: tl.tensor, cu_q: tl.tensor, cu_q_step: tl.tensor, batch: tl.tensor, q_len: tl.tensor,
    kv_lens: tl.tensor, kv_lens_step: tl.tensor, cu_k: tl.tensor, cu_k_step: tl.tensor, leftpad: tl.tensor,
    leftpad_step: tl.tensor, kv_len: tl.tensor, appended: tl.tensor, capacity: tl.tensor,
    window_left: tl.tensor, window_right: tl.tensor, workers: tl.tensor, slots: tl.tensor,
    spare_units: tl.tensor, piece_tokens: tl.tensor, group: tl.tensor, kv_heads: tl.tensor,
    PACKED: tl.constexpr, rows: tl.tensor, INVARIANT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Three passes over the batch: sum its work, weigh the limits, and list the sequences."""
    lanes, index = tl.arange(0, WIDTH), tl.arange(0, _LIMITS)
    header, first_units, first_tokens, sequences, _units = parts_of(scratch, batch)
    work, longest, queries = tl.zeros([WIDTH], tl.float32), tl.zeros([WIDTH], tl.float32), tl.zeros([WIDTH], tl.int64)
    total, large, large_work = (
        tl.zeros([_LIMITS], tl.float32), tl.zeros([_LIMITS], tl.float32), tl.zeros([_LIMITS], tl.float32)
    )  # fmt: skip
    tallest, added, stored = (
        tl.zeros([_LIMITS], tl.float32), tl.zeros([_LIMITS], tl.float32), tl.zeros([_LIMITS], tl.float32)
    )  # fmt: skip
    units_before, merged_before, stored_before = batch * 0, batch * 0, batch * 0
    for PASS in tl.static_range(3):
        if PASS == 1:
            # No split; the longest tile in 2 to 8 parts; and fractions of a worker's share, 7% apart.
            top = tl.max(longest)
            share = tl.sum(work) * kv_heads / workers * tl.exp2((index - 24) * 0.1)
            limits = tl.maximum(tl.where(index < 8, top / (index + 1) + 1, share), LEAST_KEYS)
            per_key = tl.where(index == 0, 0.0, 0.9999 / limits)
        if PASS == 2:
            waves = tl.ceil(large / workers) * large_work / tl.maximum(large, 1.0)
            finish = tl.maximum(tl.maximum(total / workers, tallest), waves)
            finish += stored * (group * kv_heads * _MERGE_COST / (rows * workers))
            excess = tl.maximum(added / (spare_units + 1e-9), stored / (piece_tokens + 1e-9)) * 1.001
            best = tl.argmin(tl.where((excess > 1) & (index > 0), float("inf"), finish), 0)
            chosen = tl.sum(tl.where(index == best, per_key, 0.0))
            sane = cu_q is None or tl.sum(queries) <= q_len  # offsets that fall give sequences the same queries
        done = batch * 0
        while done < batch:
            start, count, origin, first, end = ranges_of(
                done + lanes, cu_q, cu_q_step, batch, q_len, kv_lens, kv_lens_step, cu_k, cu_k_step, leftpad,
                leftpad_step, kv_len, appended, capacity, PACKED,
            )  # fmt: skip
            tiles, most, fewest = sizes_of(count, first, end, window_left, window_right, group, rows)
            if PASS == 0:
                work, longest, queries = work + tiles * (most + fewest) / 2, tl.maximum(longest, most), queries + count
            if PASS == 1 and not INVARIANT:
                parts = pieces_for(most[:, None], per_key[None, :]).to(tl.float32)
                each, units = 1 / parts, parts * (tiles * kv_heads)[:, None]
                fill = count * (group * _PIECE_COST / rows) / tl.maximum(tiles, 1)
                high, spread = most[:, None] * each, (most - fewest)[:, None] * each
                cost = high + tl.where(parts > 1, fill[:, None], 0.0) + _UNIT_COST
                # Workers take large units in waves, and small ones fill the gaps.
                bar = 0.35 * tl.minimum(limits, top)[None, :]
                above = clamp((high - bar) / tl.maximum(spread, 1.0), 0.0, 1.0)
                total += tl.sum(units * (cost - spread / 2), 0)
                large += tl.sum(units * above, 0)
                large_work += tl.sum(units * above * (cost - above * spread / 2), 0)
                tallest = tl.maximum(tallest, tl.max(cost, 0))
                stored += tl.sum(tl.where(parts > 1, parts * count[:, None], 0.0), 0)
                added += tl.sum((parts - 1) * (tiles * kv_heads)[:, None], 0)
            if PASS == 2:
                pieces = tl.where(sane, _chosen_pieces(count, most, chosen, INVARIANT), 1)
                # How long the sequence's units would run on, once the last has started.
                tail = fewest + (most - fewest) * workers / (workers + tiles * kv_heads * pieces)
                weight = tl.minimum(tail / pieces, 2.0**22).to(tl.int32) * WIDTH + (WIDTH - 1 - lanes)
                seq, listed = done + WIDTH - 1 - tl.sort(weight, descending=True) % WIDTH, done + lanes < batch
                start, count, origin, first, end = ranges_of(
                    seq, cu_q, cu_q_step, batch, q_len, kv_lens, kv_lens_step, cu_k, cu_k_step, leftpad, leftpad_step,
                    kv_len, appended, capacity, PACKED,
                )  # fmt: skip
                tiles, most, fewest = sizes_of(count, first, end, window_left, window_right, group, rows)
                pieces = tl.where(sane, _chosen_pieces(count, most, chosen, INVARIANT), 1)
                own_units, own_merged, place = tiles * kv_heads * pieces, tl.where(pieces > 1, count, 0), done + lanes
                tl.store(first_units + place, units_before + tl.cumsum(own_units, 0) - own_units, listed)
                tl.store(first_tokens + place, merged_before + tl.cumsum(own_merged, 0) - own_merged, listed)
                own_stored = own_merged * pieces
                record = sequences + place * RECORD
                tl.store(record, seq, listed)
                tl.store(record + 1, pieces, listed)
                tl.store(record + 2, stored_before + tl.cumsum(own_stored, 0) - own_stored, listed)
                tl.store(record + 3, start, listed)
                tl.store(record + 4, count, listed)
                tl.store(record + 5, origin, listed)
                tl.store(record + 6, first, listed)
                tl.store(record + 7, end, listed)
                units_before += tl.sum(own_units)
                merged_before += tl.sum(own_merged)
                stored_before += tl.sum(own_stored)
            done += WIDTH
    tl.store(header + TAKEN, 0)
    tl.store(header + UNITS, clamp(units_before, 0, slots + spare_units))
    tl.store(header + MERGED, merged_before)


@triton.jit
def _list_units(
    scratch: tl.tensor, batch: tl.tensor, window_left: tl.tensor, window_right: tl.tensor, group: tl.tensor,
    kv_heads: tl.tensor, rows: tl.tensor, block_keys: tl.tensor, cached_keys: tl.tensor, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """Write this program's share of the records that `read_unit` reads."""
    header, first_units, _first_tokens, sequences, units = parts_of(scratch, batch)
    done, total = tl.program_id(0) * AT_ONCE, tl.load(header + UNITS)
    while done < total:
        unit = done + tl.arange(0, AT_ONCE)
        place, span = unit * 0, batch
        while span > 1:
            place += tl.where(tl.load(first_units + place + span // 2) <= unit, span // 2, 0)
            span -= span // 2
        seq, pieces, stored, start, count, origin, first, end = read_sequence(sequences, place)
        rank = unit - tl.load(first_units + place)
        busy, stream, row = find_tile(rank, count, end // pieces, kv_heads * pieces, group, cached_keys, rows)
        some_from, some_to, all_from, all_to = tile_keys(row, count, first, end, window_left, window_right, group, rows)
        piece = stream // kv_heads
        some_from, some_to, all_from, all_to = piece_keys(
            some_from, some_to, all_from, all_to, piece, pieces, block_keys
        )
        at, listed = units + unit * (2 * RECORD), unit < total
        tl.store(at, tl.where(busy, some_from, 0), listed)
        tl.store(at + 1, tl.where(busy, some_to, 0), listed)
        tl.store(at + 2, all_from, listed)
        tl.store(at + 3, all_to, listed)
        tl.store(at + 4, end - count, listed)
        tl.store(at + 5, seq, listed)
        tl.store(at + 6, start, listed)
        tl.store(at + 7, tl.where(busy, count, 0), listed)
        tl.store(at + 8, stream % kv_heads, listed)
        tl.store(at + 9, tl.maximum(row, 0), listed)
        tl.store(at + 10, piece, listed)
        tl.store(at + 11, tl.where(pieces > 1, stored + piece * count, -1), listed)
        tl.store(at + 12, origin, listed)
        done += tl.num_programs(0) * AT_ONCE


@triton.jit(do_not_specialize=(*UNSPECIALIZED, *_SIZES))
def plan_units(
    scratch: tl.tensor, cu_q: tl.tensor, cu_q_step: tl.tensor, batch: tl.tensor, q_len: tl.tensor,
    kv_lens: tl.tensor, kv_lens_step: tl.tensor, cu_k: tl.tensor, cu_k_step: tl.tensor, leftpad: tl.tensor,
    leftpad_step: tl.tensor, kv_len: tl.tensor, appended: tl.tensor, capacity: tl.tensor,
    window_left: tl.tensor, window_right: tl.tensor, workers: tl.tensor, slots: tl.tensor,
    spare_units: tl.tensor, piece_tokens: tl.tensor, group: tl.tensor, kv_heads: tl.tensor,
    PACKED: tl.constexpr, rows: tl.tensor, block_keys: tl.tensor, cached_keys: tl.tensor,
    INVARIANT: tl.constexpr, WIDTH: tl.constexpr, AT_ONCE: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Splitting may add `spare_units` to the `slots` of the unsplit batch, and store `piece_tokens` tokens."""
    await_earlier_kernels(EARLY)
    release_later_kernels(EARLY)
    _plan(
        scratch, cu_q, cu_q_step, batch, q_len, kv_lens, kv_lens_step, cu_k, cu_k_step, leftpad, leftpad_step, kv_len,
        appended, capacity, window_left, window_right, workers, slots, spare_units, piece_tokens, group, kv_heads,
        PACKED, rows, INVARIANT, WIDTH,
    )  # fmt: skip
    tl.debug_barrier()
    _list_units(scratch, batch, window_left, window_right, group, kv_heads, rows, block_keys, cached_keys, AT_ONCE)
