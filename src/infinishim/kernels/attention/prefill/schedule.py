"""What the planner leaves in a prefill's scratch.

A unit of work is one tile of one KV head, over one piece of its keys. The schedule is int32: a header; for each
sequence, in the order of running, its first unit, its first token among those to merge, and a record; and a record
for each unit. The pieces' rows follow it: by sequence, piece, token and head. A wave keeps notes in the units' records.
"""

import triton
import triton.language as tl

from infinishim.kernels.attention.prefill.tiles import SEARCH_WIDTH
from infinishim.kernels.early_launch import await_earlier_kernels, release_later_kernels

PLANNED, WHOLE, WAVE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
"""The ways for a worker to find its unit: in the schedule, with `whole_unit` or with `wave_unit`."""
TAKEN, UNITS, MERGED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
"""The header: a counter for workers to draw units from, the number of units, and that of tokens to merge."""
RECORD = tl.constexpr(8)
"""Words in a sequence's record, and in the header. A unit's has twice as many, as a note does."""


def schedule_words(batch: int, units: int) -> int:
    return (1 + 2 * -(-batch // RECORD.value) + batch + 2 * units) * RECORD.value


@triton.jit
def reset_counter(scratch: tl.tensor, EARLY: tl.constexpr) -> None:
    """The kernel that stands in for the planner when workers need only the counter."""
    release_later_kernels(EARLY)
    await_earlier_kernels(EARLY)
    tl.store(scratch.to(tl.pointer_type(tl.int32)) + TAKEN, 0)


@triton.jit
def parts_of(scratch: tl.tensor, batch: tl.tensor) -> tuple:
    """Pointers to the header, the first units, the first tokens to merge, the sequences and the units."""
    header, groups = scratch.to(tl.pointer_type(tl.int32)), (batch + RECORD - 1) // RECORD
    return (
        header, header + RECORD, header + (1 + groups) * RECORD, header + (1 + 2 * groups) * RECORD,
        header + (1 + 2 * groups + batch) * RECORD,
    )  # fmt: skip


@triton.jit
def pieces_in(scratch: tl.tensor, batch: tl.tensor, most_units: tl.tensor) -> tl.tensor:
    return scratch + (1 + 2 * ((batch + RECORD - 1) // RECORD) + batch + 2 * most_units) * RECORD


@triton.jit
def read_sequence(sequences: tl.tensor, place: tl.tensor) -> tuple:
    """A sequence, its pieces, its first token among all pieces, and what `query_range` and `key_range` give."""
    at = sequences + place * RECORD
    return (
        tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5),
        tl.load(at + 6), tl.load(at + 7),
    )  # fmt: skip


@triton.jit
def read_unit(header: tl.tensor, units: tl.tensor, unit: tl.tensor) -> tuple:
    """Whether there is such a unit, which is below the call's bound on them, and if so its record.

    That holds the four bounds of `tile_keys`; where the sequence's first query stands; the sequence, its first token
    and its queries; the KV head, first row and piece; the piece's first token among all pieces, or -1 if the sequence
    is whole; and the `origin` of its keys.
    """
    at = units + unit * (2 * RECORD)
    return (
        unit < tl.load(header + UNITS), tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4),
        tl.load(at + 5), tl.load(at + 6), tl.load(at + 7), tl.load(at + 8), tl.load(at + 9), tl.load(at + 10),
        tl.load(at + 11), tl.load(at + 12),
    )  # fmt: skip


@triton.jit
def place_of(firsts: tl.tensor, batch: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The last place whose entry in `firsts` is at most the scalar `wanted`."""
    place, span = wanted * 0, batch
    while span > 1:
        step = (span + SEARCH_WIDTH - 1) // SEARCH_WIDTH
        ahead = tl.minimum(tl.arange(0, SEARCH_WIDTH) * step, span - 1)
        passed = tl.max(tl.where(tl.load(firsts + place + ahead) <= wanted, ahead, 0), 0)
        place += passed
        span = tl.minimum(step, span - passed)
    return place
