"""A row's shortlist: the tokens within a range of logits, in order, with their keys and weights."""

import triton
import triton.language as tl

from infinishim.kernels.floats import to_key
from infinishim.kernels.sampling.survey import GROUP, bin_of, weight_of

_LOWEST = tl.constexpr(-(2**31))
_HIGHEST = tl.constexpr(2**31 - 1)
_WAYS = tl.constexpr(16)
"""Into how many parts a step of `find_key` cuts the range of keys."""


@triton.jit
def _count_bits(x: tl.tensor) -> tl.tensor:
    x -= (x >> 1) & 0x55555555
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return (((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


@triton.jit
def _group_ids(groups: tl.tensor, at: tl.tensor, count: tl.tensor) -> tl.tensor:
    if groups is not None:
        at = tl.load(groups + at, mask=at < count, other=0)
    return at


@triton.jit
def marks_of(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """For each group of `x`, a word with a bit for each value from `low` to `high`."""
    return tl.sum(tl.where((x >= low) & (x <= high), 1 << tl.arange(0, GROUP)[None, :], 0), 1)


@triton.jit
def collect(
    values: tl.tensor, step: tl.tensor, size: tl.tensor, groups: tl.tensor, count: tl.tensor,
    low: tl.tensor, high: tl.tensor, marks: tl.tensor, found: tl.tensor, READ: tl.constexpr, WRITE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """List in `found` where `values` lie from `low` to `high`, and return how many do.

    It looks at the `count` groups that `groups` lists or, without a list, at the first `count`.
    """
    for start in range(0, count, READ):
        at = start + tl.arange(0, READ)
        index = _group_ids(groups, at, count)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        exists = (at < count)[:, None] & (index < size)
        x = tl.load(values + index.to(tl.int64) * step, mask=exists, other=float("nan")).to(tl.float32)
        tl.store(marks + at, marks_of(x, low, high), mask=at < count)
    tl.debug_barrier()
    return list_marked(marks, groups, count, found, WRITE)


@triton.jit
def list_marked(
    marks: tl.tensor, groups: tl.tensor, count: tl.tensor, found: tl.tensor, WRITE: tl.constexpr
) -> tl.tensor:
    """The second half of `collect`, for groups that have their marks."""
    total = 0
    for start in range(0, count, WRITE):
        place = start + tl.arange(0, WRITE)
        mark = tl.load(marks + place, mask=place < count, other=0)
        first = _group_ids(groups, place, count) * GROUP
        hits = _count_bits(mark)
        slot = total + tl.cumsum(hits, 0) - hits
        total += tl.sum(hits, 0)
        for turn in range(tl.max(hits, 0)):
            tl.store(found + slot + turn, first + _count_bits(~mark & (mark - 1)), mask=mark != 0)
            mark &= mark - 1
    tl.debug_barrier()
    return total


@triton.jit
def weigh(
    logits: tl.tensor, step: tl.tensor, top: tl.tensor, bin: tl.tensor,
    tokens: tl.tensor, keys: tl.tensor, weights: tl.tensor, count: tl.tensor,
    TILE: tl.constexpr, LIBDEVICE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Write the keys and weights of `tokens`, and return the range of the keys.

    Unless `bin` is negative, tokens of other bins get a key below that range.
    """
    low, high = tl.full((TILE,), _HIGHEST, tl.int32), tl.full((TILE,), _LOWEST, tl.int32)
    for start in range(0, count, TILE):
        at = start + tl.arange(0, TILE)
        token = tl.load(tokens + at, mask=at < count, other=0)
        x = tl.load(logits + token.to(tl.int64) * step).to(tl.float32)
        weight = weight_of(x, top, LIBDEVICE)
        belongs = (at < count) & ((bin < 0) | (bin_of(weight) == bin))
        key = tl.where(belongs, to_key(x), _LOWEST)
        tl.store(keys + at, key, mask=at < count)
        tl.store(weights + at, weight.to(tl.int32, bitcast=True), mask=at < count)
        low, high = tl.minimum(low, tl.where(belongs, key, _HIGHEST)), tl.maximum(high, key)
    tl.debug_barrier()
    return tl.min(low, 0), tl.max(high, 0)


@triton.jit
def entries_at(keys: tl.tensor, weights: tl.tensor, at: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    weight = tl.load(weights + at, mask=at < count, other=0).to(tl.float32, bitcast=True)
    return tl.load(keys + at, mask=at < count, other=_LOWEST), weight


@triton.jit
def find_key(
    keys: tl.tensor, weights: tl.tensor, count: tl.tensor, low: tl.tensor, high: tl.tensor,
    target: tl.tensor, by_count: tl.tensor, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest key that, with those above it, has a mass or a count of `target`; failing that, the lowest."""
    way = tl.arange(0, _WAYS)
    while low < high:
        cut = (high - (high.to(tl.int64) - low) * way // (_WAYS - 1)).to(tl.int32)[:, None]
        mass = tl.zeros((_WAYS, TILE), tl.float64)
        inside, outside = tl.full((_WAYS, TILE), _HIGHEST, tl.int32), tl.full((_WAYS, TILE), _LOWEST, tl.int32)
        for start in range(0, count, 4 * TILE):
            for part in tl.static_range(4):
                key, weight = entries_at(keys, weights, start + part * TILE + tl.arange(0, TILE)[None, :], count)
                mass += tl.where(key >= cut, tl.where(by_count, 1.0, weight), 0.0).to(tl.float64)
                inside = tl.minimum(inside, tl.where(key >= cut, key, _HIGHEST))
                outside = tl.maximum(outside, tl.where(key >= cut, _LOWEST, key))
        reached = (tl.sum(mass, 1) >= target) | (way == _WAYS - 1)
        low = tl.max(tl.where(reached, tl.min(inside, 1), low), 0)
        high = tl.min(tl.where(reached, high, tl.max(outside, 1)), 0)
    return low


@triton.jit
def tally(
    keys: tl.tensor, weights: tl.tensor, count: tl.tensor, wanted: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The count and the mass of the entries above the key `wanted`, and the count of those that have it."""
    mass, counts = tl.zeros((TILE,), tl.float64), tl.zeros((TILE,), tl.int64)
    for start in range(0, count, TILE):
        key, weight = entries_at(keys, weights, start + tl.arange(0, TILE), count)
        mass += tl.where(key > wanted, weight, 0.0).to(tl.float64)
        counts += ((key > wanted).to(tl.int64) << 32) + (key == wanted).to(tl.int64)
    both = tl.sum(counts, 0)
    return (both >> 32).to(tl.int32), tl.sum(mass, 0), both.to(tl.int32)


@triton.jit
def nth_with_key(
    tokens: tl.tensor, keys: tl.tensor, count: tl.tensor, wanted: tl.tensor, nth: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Of the tokens with the key `wanted`, number `nth` from 1. Token 0 if there is none."""
    token = tl.zeros((TILE,), tl.int32)
    for start in range(0, count, TILE):
        at = start + tl.arange(0, TILE)
        same = (tl.load(keys + at, mask=at < count, other=_LOWEST) == wanted).to(tl.int32)
        token += tl.where((same != 0) & (tl.cumsum(same, 0) == nth), tl.load(tokens + at, mask=at < count, other=0), 0)
        nth -= tl.sum(same, 0)
    return tl.max(token, 0)
