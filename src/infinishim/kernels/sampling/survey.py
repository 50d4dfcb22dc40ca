"""The two kernels that survey the logits, with many programs to a row.

A token's *weight* is `exp(logit - the row's top)` in float32. A *group* is 32 tokens in a row. A *bin* holds the
weights that agree in their exponent and first six bits of mantissa, so a bin's count and the sum of the remaining 17
bits give its mass exactly. Both are integers: the order of the atomic additions changes nothing.
"""

import triton
import triton.language as tl

from infinishim.kernels.early_launch import await_earlier_kernels, release_later_kernels
from infinishim.kernels.floats import exp
from infinishim.kernels.sampling.request import top_k_of

GROUP = tl.constexpr(32)
FEW = tl.constexpr(256)
"""The largest top-k that needs no histogram."""
BINS = tl.constexpr(4096)
"""They reach down to a weight of 2**-64. Lighter tokens are never drawn."""
FINE_BITS = tl.constexpr(17)
FINE_STEPS = tl.constexpr(2**17)
FIRST_BIN = tl.constexpr(0x3F800000 >> 17)
"""The leading bits of the weight 1."""
COUNT_SHIFT = tl.constexpr(40)
"""An entry of the histogram has its count above this bit, and the sum below."""
ONE_TOKEN = tl.constexpr(2**40)
LONGEST_CHUNK = 2**15
"""The most tokens whose fine bits add up within 32 bits."""


@triton.jit
def weight_of(x: tl.tensor, top: tl.tensor, LIBDEVICE: tl.constexpr) -> tl.tensor:
    return exp(tl.where(x == top, 0.0, x - top), LIBDEVICE)


@triton.jit
def bin_of(weight: tl.tensor) -> tl.tensor:
    """Counts from the heaviest. It is negative for NaN."""
    return -((weight.to(tl.int32, bitcast=True) & 0x7FFFFFFF) >> FINE_BITS) + FIRST_BIN


@triton.jit
def lane_maxima(maxima: tl.tensor, groups: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """The largest logit in each of `LANES` sets of a row's groups."""
    best = tl.full((LANES,), float("-inf"), tl.float32)
    for start in range(0, groups, 8 * LANES):
        for part in tl.static_range(8):
            at = start + part * LANES + tl.arange(0, LANES)
            best = tl.maximum(best, tl.load(maxima + at, mask=at < groups, other=float("-inf")))
    return best


@triton.jit(do_not_specialize=("logits_row", "units", "maxima_groups"))
def find_maxima(
    logits: tl.tensor, logits_row: tl.tensor, logits_step: tl.tensor, units: tl.tensor,
    maxima: tl.tensor, maxima_groups: tl.tensor, histogram: tl.tensor,
    UNIT: tl.constexpr, GROUPS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Write the largest logit of each of `GROUPS` groups, and clear the row's histogram."""
    await_earlier_kernels(EARLY)
    release_later_kernels(EARLY)
    vocabulary = units * UNIT
    parts = tl.cdiv(vocabulary, GROUPS * GROUP)
    row, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    group = part * GROUPS + tl.arange(0, GROUPS)
    token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    source = logits + row * logits_row * UNIT + token.to(tl.int64) * logits_step
    x = tl.load(source, mask=token < vocabulary, other=float("-inf")).to(tl.float32)
    best = tl.max(tl.where(x == x, x, float("-inf")), 1)
    tl.store(maxima + row * maxima_groups * GROUP + group, best, mask=group * GROUP < vocabulary)
    if part == 0:
        tl.store(histogram + row * BINS + tl.arange(0, BINS), tl.zeros((BINS,), tl.int64))


@triton.jit
def _shared_bins() -> tl.tensor:
    """The address of two 32-bit words for each bin in shared memory, which Triton's language has no atomics for."""
    declare: tl.constexpr = "{ .shared .align 8 .b8 bins[32768]; mov.u32 $0, bins; }"
    return tl.inline_asm_elementwise(declare, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def _clear_shared(address: tl.tensor) -> None:
    tl.inline_asm_elementwise("st.shared.u32 [$1], 0; // $0", "=r,r", [address], tl.int32, is_pure=False, pack=1)


@triton.jit
def _add_shared(address: tl.tensor, value: tl.tensor, live: tl.tensor) -> None:
    add: tl.constexpr = "{ .reg .pred live; setp.ne.s32 live, $3, 0; @live red.shared.add.u32 [$1], $2; } // $0"
    tl.inline_asm_elementwise(add, "=r,r,r,r", [address, value, live.to(tl.int32)], tl.int32, is_pure=False, pack=1)


@triton.jit
def _read_shared(address: tl.tensor) -> tl.tensor:
    word = tl.inline_asm_elementwise("ld.shared.u32 $0, [$1];", "=r,r", [address], tl.uint32, is_pure=False, pack=1)
    return word.to(tl.int64)


@triton.jit(do_not_specialize=("logits_row", "units", "k", "k_step", "maxima_groups", "tiles"))
def fill_histogram(
    logits: tl.tensor, logits_row: tl.tensor, logits_step: tl.tensor, units: tl.tensor,
    k: tl.tensor, k_step: tl.tensor, maxima: tl.tensor, maxima_groups: tl.tensor, histogram: tl.tensor,
    tiles: tl.tensor,
    UNIT: tl.constexpr, TILE: tl.constexpr, SHARED: tl.constexpr, LIBDEVICE: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Add `tiles` tiles of a row to its histogram, unless its top-k is few. `SHARED` adds them up on the chip first."""
    await_earlier_kernels(EARLY)
    release_later_kernels(EARLY)
    row, vocabulary = tl.program_id(0).to(tl.int64), units * UNIT
    if top_k_of(k, k_step, row, vocabulary) > FEW:
        top = tl.max(lane_maxima(maxima + row * maxima_groups * GROUP, tl.cdiv(vocabulary, GROUP), 512), 0)
        entries = histogram + row * BINS
        if SHARED:
            shared = _shared_bins()
            _clear_shared(shared + tl.arange(0, 2 * BINS) * 4)
            tl.debug_barrier()
        first = tl.program_id(1) * tiles
        for tile in range(first, tl.minimum(first + tiles, tl.cdiv(vocabulary, TILE))):
            token = tile * TILE + tl.arange(0, TILE)
            source = logits + row * logits_row * UNIT + token.to(tl.int64) * logits_step
            weight = weight_of(tl.load(source, mask=token < vocabulary).to(tl.float32), top, LIBDEVICE)
            bin = bin_of(weight)
            fine = weight.to(tl.int32, bitcast=True) & (FINE_STEPS - 1)
            live = (token < vocabulary) & (bin >= 0) & (bin < BINS)
            if SHARED:
                _add_shared(shared + bin * 4, tl.full((TILE,), 1, tl.int32), live)
                _add_shared(shared + (bin + BINS) * 4, fine, live)
            else:
                tl.atomic_add(entries + bin, fine.to(tl.int64) + ONE_TOKEN, mask=live, sem="relaxed")
        if SHARED:
            tl.debug_barrier()
            for start in range(0, BINS, 1024):
                each = start + tl.arange(0, 1024)
                entry = (_read_shared(shared + each * 4) << COUNT_SHIFT) + _read_shared(shared + (each + BINS) * 4)
                tl.atomic_add(entries + each, entry, mask=entry != 0, sem="relaxed")
