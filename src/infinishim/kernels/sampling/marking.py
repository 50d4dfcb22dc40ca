"""The two kernels that mark the tokens among which each of `draw.py`'s searches may end, unless top-k is few.

A search's target follows from where the one before it ends, which the histogram tells to within a token's weight. So
all three have a narrow range of bins in advance, and one pass of many programs over the row marks them all.
"""

import triton
import triton.language as tl

from infinishim.kernels.early_launch import await_earlier_kernels, release_later_kernels
from infinishim.kernels.sampling.bins import bin_reaching, lightest, read_bins, sum_before
from infinishim.kernels.sampling.request import share_of, top_k_of, top_p_of
from infinishim.kernels.sampling.shortlist import marks_of
from infinishim.kernels.sampling.survey import BINS, FEW, GROUP, lane_maxima

SEARCHES = tl.constexpr(3)
_SLACK = tl.constexpr(1e-6)
"""More than the relative error of a sum of masses."""
_MARGIN = tl.constexpr(1e-4)
"""More than the error of the logarithm that turns a bin's edges into logits."""


@triton.jit
def _store_range(at: tl.tensor, top: tl.tensor, first: tl.tensor, last: tl.tensor) -> None:
    tl.store(at, top + (tl.log(lightest(last)) - _MARGIN))
    tl.store(at + 1, top + (tl.log(lightest(first - 1)) + _MARGIN))


@triton.jit(do_not_specialize=("units", "k", "k_step", "p", "p_step", "seeded", "start", "maxima_groups"))
def bound_searches(
    units: tl.tensor, k: tl.tensor, k_step: tl.tensor, p: tl.tensor, p_step: tl.tensor,
    seeded: tl.int64, start: tl.int64, shares: tl.tensor,
    maxima: tl.tensor, maxima_groups: tl.tensor, histogram: tl.tensor, ranges: tl.tensor,
    UNIT: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Write the lowest and the highest logit of each of a row's searches."""
    await_earlier_kernels(EARLY)
    release_later_kernels(EARLY)
    row, vocabulary = tl.program_id(0).to(tl.int64), units * UNIT
    kept = top_k_of(k, k_step, row, vocabulary)
    if kept > FEW:
        nucleus, share = top_p_of(p, p_step, row), share_of(seeded, start, shares, row)
        counts, mass = read_bins(histogram + row * BINS)
        top = tl.max(lane_maxima(maxima + row * maxima_groups * GROUP, tl.cdiv(vocabulary, GROUP), 512), 0)
        row_ranges, before = ranges + row * 2 * SEARCHES, tl.cumsum(mass, 0) - mass

        bin = bin_reaching(counts, tl.cumsum(counts, 0) - counts, kept)
        _store_range(row_ranges, top, bin, bin)
        taken = (tl.minimum(kept, sum_before(counts, bin + 1)) - sum_before(counts, bin)).to(tl.float64)
        ahead = sum_before(mass, bin)
        least = nucleus * (ahead + taken * lightest(bin).to(tl.float64)) * (1 - _SLACK)
        most = nucleus * (ahead + taken * lightest(bin - 1).to(tl.float64)) * (1 + _SLACK)

        first = bin_reaching(counts, before, least)
        _store_range(row_ranges + 2, top, first, bin_reaching(counts, before, most))
        most += lightest(first - 1).to(tl.float64)  # the nucleus ends on a whole token

        first = bin_reaching(counts, before, share * least)
        _store_range(row_ranges + 4, top, first, bin_reaching(counts, before, share * most))


@triton.jit(do_not_specialize=("logits_row", "units", "k", "k_step"))
def mark_ranges(
    logits: tl.tensor, logits_row: tl.tensor, logits_step: tl.tensor, units: tl.tensor,
    k: tl.tensor, k_step: tl.tensor, ranges: tl.tensor, marks: tl.tensor,
    UNIT: tl.constexpr, GROUPS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """For each search, mark the tokens of `GROUPS` groups that lie in its range."""
    await_earlier_kernels(EARLY)
    release_later_kernels(EARLY)
    vocabulary = units * UNIT
    groups, parts = tl.cdiv(vocabulary, GROUP), tl.cdiv(vocabulary, GROUPS * GROUP)
    row, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    if top_k_of(k, k_step, row, vocabulary) > FEW:
        group = part * GROUPS + tl.arange(0, GROUPS)
        token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        source = logits + row * logits_row * UNIT + token.to(tl.int64) * logits_step
        x = tl.load(source, mask=token < vocabulary, other=float("nan")).to(tl.float32)
        for search in tl.static_range(SEARCHES):
            at = row * SEARCHES + search
            found = marks_of(x, tl.load(ranges + 2 * at), tl.load(ranges + 2 * at + 1))
            tl.store(marks + at * groups + group, found, mask=group < groups)
