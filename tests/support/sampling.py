"""Top-k, top-p sampling by its definition, in Python's own numbers, and logits that reach each part of the kernels."""

import bisect
import itertools
import math
import random

import torch


def share_at(seed, position):
    """Number `position` of the seed's stream."""
    state = (random.Random(seed % 2**64).getrandbits(64) + position * 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return (state >> 11) / 2**53


def token_at(row, k, p, share):
    ranked = sorted(range(len(row)), key=lambda token: -row[token])[: k if k > 0 else None]
    top = row[ranked[0]]
    mass = list(itertools.accumulate(1.0 if row[token] == top else math.exp(row[token] - top) for token in ranked))
    last = bisect.bisect_left(mass, p * mass[-1]) if 0 < p < 1 else -1
    return ranked[bisect.bisect_left(mass, share * mass[last])]


def _banned(x):
    return x.masked_fill(torch.rand_like(x) < 0.99, -math.inf)


LOGITS = {
    "normal": lambda x: x,
    "peaked": lambda x: 4 * x + 10,
    "nearly flat": lambda x: x / 500,
    "ties": lambda x: x.round(),
    "zeros of both signs": lambda x: x * 0,
    "ascending": lambda x: x.sort().values,
    "mostly banned": _banned,
    "all banned": lambda x: x.abs() * 0 - math.inf,
    "some forced": lambda x: x.masked_fill(x > 2.5, math.inf),
    "far apart": lambda x: 1e4 * x,
}
"""Each makes logits from normal numbers."""
