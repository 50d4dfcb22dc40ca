"""Read a row's histogram, which `survey.py` describes."""

import triton
import triton.language as tl

from infinishim.kernels.sampling.survey import BINS, COUNT_SHIFT, FINE_BITS, FINE_STEPS, FIRST_BIN, ONE_TOKEN


@triton.jit
def lightest(bin: tl.tensor) -> tl.tensor:
    return ((-bin + FIRST_BIN) << FINE_BITS).to(tl.float32, bitcast=True)


@triton.jit
def read_bins(entries: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The count and the mass of each bin."""
    bin = tl.arange(0, BINS)
    entry = tl.load(entries + bin)
    counts = (entry >> COUNT_SHIFT).to(tl.int32)
    fine = (entry & (ONE_TOKEN - 1)).to(tl.float64)
    last_bit = (lightest(bin - 1) - lightest(bin)) * (1.0 / FINE_STEPS)
    return counts, counts.to(tl.float64) * lightest(bin).to(tl.float64) + fine * last_bit.to(tl.float64)


@triton.jit
def bin_reaching(counts: tl.tensor, before: tl.tensor, target: tl.tensor) -> tl.tensor:
    """The bin in which an amount reaches `target`, or else the last. `before` is the amount ahead of each bin."""
    return tl.max(tl.where((counts > 0) & (before < target), tl.arange(0, BINS), 0), 0)


@triton.jit
def sum_before(values: tl.tensor, bin: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, BINS) < bin, values, 0), 0)
