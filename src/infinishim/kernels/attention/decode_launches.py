"""Put a kernel whose workers share the line of `decode_line.py` before the merge, with the scratch that both use."""

from collections.abc import Callable
from typing import Any, NamedTuple

from infinishim.core.platform import Platform
from infinishim.kernels.attention.common import query_arguments, score_arguments
from infinishim.kernels.attention.merge import merge_launch
from infinishim.kernels.attention.notes import NOTE
from infinishim.kernels.attention.pieces import row_words
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.early_launch import early_launch_options
from infinishim.kernels.launch import Launch, Steps
from infinishim.kernels.scratch import scratch_spec, with_scratch

_UNSPLIT_KEYS = 256
"""Up to this capacity, a second launch takes longer than splitting saves."""
_WHOLE = 30
"""A grain so coarse that every item is one step."""


class Line(NamedTuple):
    """What must be known of a kernel that works along the line."""

    span: int
    """Queries in a tile."""
    keys: int
    """In a block."""
    workers: int
    gap: int
    """Starting on a sequence takes about as long as this many blocks."""


def on_line(op: AttentionProblem, platform: Platform, line: Line, attend: Callable[[dict[str, Any]], Launch]) -> Steps:
    """The launches. `attend` builds the main one, from its arguments for the queries, the scores and the line."""
    batch, q_len, span, workers = op.batch, op.q.shape[-3], line.span, line.workers
    piece_tokens = min(span, q_len)
    split = workers > 1 and op.num_splits != 1 and op.capacity > _UNSPLIT_KEYS
    # Steps are one block long, unless the line of batched queries could then overflow 32 bits.
    most_keys = batch * op.capacity * (-(-q_len // span) if op.cu_q is None else 1)
    grain = min(max(line.keys.bit_length() - 1, most_keys.bit_length() - 29), _WHOLE) if split else _WHOLE

    size = workers * (NOTE.value + (2 * piece_tokens * op.heads * row_words(op.value_dim) if split else 0))
    scratch = scratch_spec((size,), "float32", op.q.device, op.tensors)
    steps = {"scratch": scratch, "piece_tokens": piece_tokens, "grain": grain, "gap": line.gap if split else 0}
    scores = score_arguments(op) | ({"window_right": None} if op.is_decode else {})  # No key is ahead of a lone query.
    main = attend(query_arguments(op) | scores | steps | {"EARLY": bool(early_launch_options(platform))})
    # Built even if unused, so that a wider table compiles nothing.
    merge = merge_launch(op, platform, scratch, 0, workers, 2 * min(span, op.most_queries) * op.heads)
    return with_scratch(scratch, main, merge) if split else with_scratch(scratch, main)
