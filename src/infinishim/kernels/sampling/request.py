"""What a row asks for, read on the device: its top-k, its top-p and its random number."""

import triton
import triton.language as tl

from infinishim.kernels.sampling.randomness import GAMMA, ROUNDS, as_int64

_GAMMA = tl.constexpr(as_int64(GAMMA))
_SHIFT_1, _FACTOR_1, _SHIFT_2, _FACTOR_2 = (tl.constexpr(as_int64(number)) for pair in ROUNDS for number in pair)


@triton.jit
def top_k_of(k: tl.tensor, k_step: tl.tensor, row: tl.tensor, vocabulary: tl.tensor) -> tl.tensor:
    """The row's top-k, which is the vocabulary if it has none."""
    kept = vocabulary
    if k is not None:
        asked = tl.load(k + row * k_step)
        kept = tl.where((asked > 0) & (asked < vocabulary), asked, vocabulary).to(tl.int32)
    return kept


@triton.jit
def top_p_of(p: tl.tensor, p_step: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The row's top-p, which is 1 if it has none."""
    nucleus = tl.full((), 1, tl.float64)
    if p is not None:
        asked = tl.load(p + row * p_step).to(tl.float64)
        nucleus = tl.where((asked > 0) & (asked < 1), asked, nucleus)
    return nucleus


@triton.jit
def _shifted(bits: tl.tensor, BY: tl.constexpr) -> tl.tensor:
    return (bits.to(tl.uint64, bitcast=True) >> BY).to(tl.int64, bitcast=True)


@triton.jit
def share_of(seeded: tl.tensor, start: tl.tensor, shares: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The row's random number. It follows from the generator's state `start` if `seeded`, and is otherwise given."""
    bits = row * _GAMMA + start
    bits = (bits ^ _shifted(bits, _SHIFT_1)) * _FACTOR_1
    bits = (bits ^ _shifted(bits, _SHIFT_2)) * _FACTOR_2
    uniform = _shifted(bits, 11).to(tl.float64) * (1.0 / 2**53)
    return tl.where(seeded != 0, uniform, tl.load(shares + row, mask=seeded == 0))
