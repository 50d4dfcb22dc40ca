"""A seed's stream of random numbers: SplitMix64, which is the same on every device."""

import functools
import operator
import random

import torch
from torch import Tensor

from infinishim.core.expect import expect

GAMMA = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def as_int64(value: int) -> int:
    """The signed integer with the same lowest 64 bits."""
    return (value + 2**63) % 2**64 - 2**63


def traceable_seed(seed: int) -> int:
    """Under torch.compile, whose integers are signed, the negative seed that gives the same draws."""
    return seed - 2**64 if torch.compiler.is_compiling() and 2**63 <= seed < 2**64 else seed


@functools.lru_cache(maxsize=1024)
def _origin(seed: int) -> int:
    return random.Random(seed % 2**64).getrandbits(64)


def stream_start(seed: int | None, offset: int | None) -> int | None:
    """The generator's state at number `offset` of the seed's stream, as an int64. None without a seed."""
    expect(seed is None or -(2**63) <= seed < 2**64, "seed", seed, "an integer of 64 bits")
    expect(offset is None or 0 <= offset < 2**64, "offset", offset, "0 to 2**64 - 1")
    return None if seed is None else as_int64(_origin(operator.index(seed)) + operator.index(offset or 0) * GAMMA)


def uniform(start: int, rows: int, device: torch.device) -> Tensor:
    """The numbers from state `start` onwards, as integers below 2**53."""
    bits = torch.arange(rows, device=device).mul_(as_int64(GAMMA)).add_(start)
    for shift, factor in ROUNDS:
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * as_int64(factor)
    return (bits >> 11) & (2**53 - 1)
