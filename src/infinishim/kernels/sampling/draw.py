"""The kernel that draws each row's token, with one program to a row.

It finds the token that sorting would, by three searches down the ranking: to the k-th token, to top-p of the mass
so far, and to the random share of what is then left. Each search reads only a shortlist. For a small top-k, the
groups' maxima give one that serves all three; otherwise it is the bin of the histogram in which the search ends,
whose tokens `marking.py` has marked.
"""

import triton
import triton.language as tl

from infinishim.kernels.early_launch import await_earlier_kernels, release_later_kernels
from infinishim.kernels.floats import from_key, to_key
from infinishim.kernels.sampling.bins import bin_reaching, read_bins, sum_before
from infinishim.kernels.sampling.marking import SEARCHES
from infinishim.kernels.sampling.request import share_of, top_k_of, top_p_of
from infinishim.kernels.sampling.shortlist import collect, entries_at, find_key, list_marked, nth_with_key, tally, weigh
from infinishim.kernels.sampling.survey import BINS, FEW, GROUP, lane_maxima, weight_of

_SHORT = tl.constexpr(128)
"""The longest shortlist that is ranked by comparing all its pairs."""
_LIST = tl.constexpr(2048)
"""Groups whose marks are listed at a time."""
_DEPTH = tl.constexpr(44.0)
"""A logit this far below the top is as light as the last bin."""


@triton.jit
def _find_bin(entries: tl.tensor, target: tl.tensor, by_count: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The bin in which the mass or the count reaches `target`, or else the last; the count and mass before it."""
    counts, mass = read_bins(entries)
    amount = tl.where(by_count, counts.to(tl.float64), mass)
    found = bin_reaching(counts, tl.cumsum(amount, 0) - amount, target)
    return found, sum_before(counts, found), sum_before(mass, found)


@triton.jit
def _floor(best: tl.tensor, kept: tl.tensor, spare: tl.tensor) -> tl.tensor:
    """Number `kept` of the lanes' maxima. That many tokens reach it, so all those of the top k do."""
    key, reaching = to_key(best), tl.zeros((32, FEW), tl.int32)
    tl.store(spare + tl.arange(0, FEW), key)
    tl.debug_barrier()
    for start in range(0, FEW, 32):
        reaching += (tl.load(spare + start + tl.arange(0, 32)[:, None]) >= key[None, :]).to(tl.int32)
    return tl.max(tl.where(tl.sum(reaching, 0) >= kept, best, float("-inf")), 0)


@triton.jit
def _draw_from_short(
    tokens: tl.tensor, keys: tl.tensor, weights: tl.tensor, count: tl.tensor,
    kept: tl.tensor, nucleus: tl.tensor, share: tl.tensor,
) -> tl.tensor:  # fmt: skip
    at = tl.arange(0, _SHORT)
    token = tl.load(tokens + at, mask=at < count, other=0)
    key, weight = entries_at(keys, weights, at, count)
    ranks, masses = tl.zeros((32, _SHORT), tl.int32), tl.zeros((32, _SHORT), tl.float64)
    for start in range(0, count, 32):
        other = start + tl.arange(0, 32)[:, None]
        other_key, other_weight = entries_at(keys, weights, other, count)
        ahead = (other_key > key[None, :]) | ((other_key == key[None, :]) & (other < at[None, :]))
        ranks += ahead.to(tl.int32)
        masses += tl.where(ahead, other_weight, 0.0).to(tl.float64)
    rank, before, weight = tl.sum(ranks, 0), tl.sum(masses, 0), weight.to(tl.float64)
    live = (at < count) & (rank < kept)
    live &= before < nucleus * tl.sum(tl.where(live, weight, 0.0), 0)
    live &= (before < share * tl.sum(tl.where(live, weight, 0.0), 0)) | (rank == 0)
    return tl.max(tl.where(live, (rank << 22) + token, 0), 0) & ((1 << 22) - 1)


_UNSPECIALIZED = (
    "logits_row", "units", "rows", "k", "k_step", "p", "p_step", "start", "out", "out_step", "maxima_groups",
    "seeded", "lists",
)  # fmt: skip


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def draw_tokens(
    logits: tl.tensor, logits_row: tl.tensor, logits_step: tl.tensor, units: tl.tensor, rows: tl.tensor,
    k: tl.tensor, k_step: tl.tensor, p: tl.tensor, p_step: tl.tensor,
    seeded: tl.int64, start: tl.int64, shares: tl.tensor, out: tl.tensor, out_step: tl.tensor,
    maxima: tl.tensor, maxima_groups: tl.tensor, histogram: tl.tensor, marks: tl.tensor, lists: tl.tensor,
    UNIT: tl.constexpr, THREADS: tl.constexpr, LIBDEVICE: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    await_earlier_kernels(EARLY)
    release_later_kernels(EARLY)
    vocabulary = units * UNIT
    groups = tl.cdiv(vocabulary, GROUP)
    room = tl.maximum(vocabulary, FEW)
    tokens = lists + tl.program_id(0).to(tl.int64) * 3 * room
    keys, weights = tokens + room, tokens + 2 * room
    for number in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.zeros((), tl.int64) + number
        source, entries = logits + row * logits_row * UNIT, histogram + row * BINS
        row_maxima = maxima + row * maxima_groups * GROUP
        kept = top_k_of(k, k_step, row, vocabulary)
        nucleus, share = top_p_of(p, p_step, row), share_of(seeded, start, shares, row)
        best = lane_maxima(row_maxima, groups, FEW)
        top = tl.max(best, 0)

        count, low, high, mass = 0, 0, 0, tl.zeros((), tl.float64)
        if kept <= FEW:
            floor = tl.maximum(_floor(best, kept, tokens), top - _DEPTH)
            count = collect(
                row_maxima, 1, groups, None, tl.cdiv(groups, GROUP), floor, top, keys, weights, 256, THREADS
            )
            count = tl.where(floor == top, tl.minimum(count, kept), count)  # ties go to the first tokens
            count = collect(source, logits_step, vocabulary, weights, count, floor, top, keys, tokens, 128, THREADS)
            low, high = weigh(source, logits_step, top, -1, tokens, keys, weights, count, THREADS, LIBDEVICE)
        else:
            mass = tl.sum(read_bins(entries)[1], 0)

        if (kept <= FEW) & (count <= _SHORT):
            token = _draw_from_short(tokens, keys, weights, count, kept, nucleus, share)
        else:
            listed, key, nth = -1, 0, 0
            for search in range(SEARCHES):
                by_count = search == 0
                if tl.where(by_count, (kept < vocabulary) | (kept <= FEW), (search == 2) | (nucleus < 1)):
                    target = tl.where(by_count, kept.to(tl.float64), tl.where(search == 1, nucleus, share) * mass)
                    count_before, mass_before = tl.zeros((), tl.int32), tl.zeros((), tl.float64)
                    if kept > FEW:
                        bin, count_before, mass_before = _find_bin(entries, target, by_count)
                        if bin != listed:
                            count = list_marked(marks + (row * SEARCHES + search) * groups, None, groups, tokens, _LIST)
                            low, high = weigh(
                                source, logits_step, top, bin, tokens, keys, weights, count, THREADS, LIBDEVICE
                            )
                            listed = bin
                    target -= tl.where(by_count, count_before.to(tl.float64), mass_before)
                    key = find_key(keys, weights, count, low, high, target, by_count, THREADS // 16)
                    count_above, mass_above, ties = tally(keys, weights, count, key, THREADS)
                    weight = weight_of(from_key(key), top, LIBDEVICE).to(tl.float64)
                    needed = tl.where(by_count, target - count_above, (target - mass_above) / weight)
                    nth = tl.minimum(tl.where(needed > 1, tl.ceil(needed), 1.0), ties.to(tl.float64)).to(tl.int32)
                    mass = mass_before + mass_above + nth * weight
            token = nth_with_key(tokens, keys, count, key, nth, THREADS)
        tl.store(out + row * out_step, token.to(out.dtype.element_ty))
        tl.debug_barrier()
