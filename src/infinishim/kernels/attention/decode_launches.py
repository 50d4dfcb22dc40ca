"""Put a kernel whose workers share the line of `decode_line.py` before the merge, with the scratch that both use."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from infinishim.core.platform import Platform
from infinishim.kernels.attention.common import query_arguments, score_arguments
from infinishim.kernels.attention.decode_merge import merge_pieces, scratch_size
from infinishim.kernels.attention.pieces import OUTPUT
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.early_launch import early_launch_options
from infinishim.kernels.launch import Launch, Steps, padded
from infinishim.kernels.scratch import scratch_spec, with_scratch

_GAP = 2
"""Starting on a sequence takes about as long as this many blocks."""
_UNSPLIT_KEYS = 256
"""Up to this capacity, a second launch takes longer than splitting saves."""
_WHOLE = 30
"""A grain so coarse that every item is one step."""
_PROGRAMS_PER_ROUND = 600
"""Starting so many programs of the merge takes as long as one more round of its loads."""
_LONGEST = 1.5
"""How many times the average length the longest sequence is taken to have."""


class Line(NamedTuple):
    """What must be known of a kernel that works along the line."""

    span: int
    """Queries in a tile."""
    keys: int
    """In a block."""
    workers: int


class _Form(NamedTuple):
    """A tile of the merge."""

    heads: int
    pieces: int
    columns: int


def on_line(op: AttentionProblem, platform: Platform, line: Line, attend: Callable[[dict[str, Any]], Launch]) -> Steps:
    """The launches. `attend` builds the main one, from its arguments for the queries, the scores and the line."""
    batch, q_len, span, workers = op.batch, op.q.shape[-3], line.span, line.workers
    piece_tokens = min(span, q_len)
    split = workers > 1 and op.num_splits != 1 and op.capacity > _UNSPLIT_KEYS
    note_per_seq = batch <= workers and q_len <= span
    # Steps are one block long, unless the line of batched queries could then overflow 32 bits.
    most_keys = batch * op.capacity * (-(-q_len // span) if op.cu_q is None else 1)
    grain = min(max(line.keys.bit_length() - 1, most_keys.bit_length() - 29), _WHOLE) if split else _WHOLE

    size = scratch_size(workers, piece_tokens * op.heads if split else 0, op.value_dim)
    scratch = scratch_spec((size,), "float32", op.q.device, op.tensors)
    query, early = query_arguments(op), early_launch_options(platform)
    shared: dict[str, Any] = {"scratch": scratch, "piece_tokens": piece_tokens, "EARLY": bool(early)}
    steps = {"grain": grain, "gap": _GAP if split else 0, "note_per_seq": int(note_per_seq)}
    main = attend(query | score_arguments(op) | shared | steps)
    # Built even if unused, so that a wider table compiles nothing.
    grid, tiles = _merge_layout(op, line, batch if note_per_seq else workers)
    merge = Launch(
        merge_pieces, grid, op.q.device, options={"num_warps": 1, "num_stages": 1, **early},
        **{name: query[name] for name in OUTPUT}, **shared, **tiles, workers=workers, HEADS=op.heads, DV=op.value_dim,
    )  # fmt: skip
    return with_scratch(scratch, main, merge) if split else with_scratch(scratch, main)


def _merge_layout(op: AttentionProblem, line: Line, notes: int) -> tuple[tuple[int, ...], dict[str, int]]:
    """The merge's grid and tiles. Every form of tile is compiled in, so that the batch picks no variant."""
    heads, columns, most = 1 if line.span == 1 else 4, min(padded(op.value_dim), 128), min(padded(line.workers), 128)
    forms = few, some, many = (
        _Form(heads, 4, columns),
        _Form(1, 16, min(columns, 64 if heads == 1 else 128)),
        _Form(1, most, min(columns, max(8, 512 * heads // most))),
    )
    tokens, blocks = min(line.span, -(-op.query_tokens // max(op.batch, 1))), -(-op.capacity // line.keys)
    pieces = min(line.workers, blocks, int(_LONGEST * line.workers / max(op.batch, 1)) + 1)
    grids = [(tokens * -(-op.heads // form.heads), notes, -(-op.value_dim // form.columns)) for form in forms]
    form = _best_form(forms, [math.prod(grid) for grid in grids], pieces)
    return grids[form], {
        "form": form, "FEW_HEADS": few.heads, "FEW": few.pieces, "FEW_DV": few.columns, "SOME": some.pieces,
        "SOME_DV": some.columns, "MANY": many.pieces, "MANY_DV": many.columns,
    }  # fmt: skip


def _best_form(forms: Sequence[_Form], programs: Sequence[int], pieces: int) -> int:
    """The one that takes the fewest rounds of loads. Among equals, the smallest tile is read soonest."""
    costs = [
        (-(-pieces // form.pieces) + max(count / _PROGRAMS_PER_ROUND, 0.5), math.prod(form))
        for form, count in zip(forms, programs, strict=True)
    ]
    return costs.index(min(costs))
