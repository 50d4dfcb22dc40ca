"""Seeded shapes of everyday serving, for the sweep."""

import math
import random
from collections.abc import Iterator

from infinishim.cli.measuring.workloads import Workload

KINDS = ("decode", "fresh", "decode", "chunk", "turn", "decode", "draft", "mixed")
MOST_BYTES, MOST_FLOPS = 2**30, 1.5e12
"""A shape is drawn again if one call would read or compute more, which keeps a call under about 3 ms."""


def _log_uniform(rng: random.Random, low: int, high: int) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _lengths(rng: random.Random, count: int, low: int, high: int, ragged: bool) -> list[int]:
    typical = _log_uniform(rng, low, high)
    return [min(high, max(1, round(typical * rng.lognormvariate(0, 0.9 * ragged)))) for _ in range(count)]


def _sequences(rng: random.Random, kind: str, ragged: bool) -> list[tuple[int, int]]:
    """Each sequence's new tokens, and its cached ones."""
    batch = _log_uniform(rng, 1, {"fresh": 64, "chunk": 16, "turn": 32}.get(kind, 256))
    if kind == "fresh":
        return [(new, 0) for new in _lengths(rng, batch, 64, 8192, ragged)]
    cached = _lengths(rng, batch, 256 if kind in ("decode", "draft", "mixed") else 2048, 2**17 - 8192, ragged)
    if kind == "decode":
        new = [1] * batch
    elif kind == "mixed":
        new = [1] * batch
        for length in _lengths(rng, rng.randint(1, 3), 64, 4096, True):
            at = rng.randint(0, len(new))
            new.insert(at, length)
            cached.insert(at, rng.choice([0, _log_uniform(rng, 256, 32768)]))
    else:
        new = _lengths(rng, batch, *{"chunk": (256, 8192), "turn": (8, 256), "draft": (2, 8)}[kind], ragged)
    return list(zip(new, cached, strict=True))[-256:]


def draw(seed: int, kind: str) -> Workload:
    rng = random.Random(f"{kind} {seed}")
    group = rng.choice([1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16])
    kv_heads = rng.choice([heads for heads in (1, 2, 4, 8, 16, 32) if 8 <= heads * group <= 64])
    head_dim, page_size, ragged = rng.choice([64, 128, 128, 256]), rng.choice([16, 256]), rng.random() < 0.5
    while True:
        sequences = _sequences(rng, kind, ragged)
        q_lens, kv_lens = tuple(new for new, _ in sequences), tuple(map(sum, sequences))
        name = (
            f"{seed}-{kind}-{len(q_lens)}x{max(q_lens)}x{max(kv_lens)}{'r' if ragged else ''}"
            f"-h{kv_heads}x{group}x{head_dim}-p{page_size}"
        )
        op = "decode" if kind == "decode" else "prefill"
        row = Workload(name, op, kv_heads * group, kv_heads, head_dim, q_lens, kv_lens, page_size=page_size)
        if row.kv_bytes <= MOST_BYTES and row.flops <= MOST_FLOPS:
            return row


def sweep(first: int, count: int) -> Iterator[Workload]:
    """A shape for each seed from `first`, the kinds taking turns."""
    return (draw(seed, KINDS[seed % len(KINDS)]) for seed in range(first, first + count))
