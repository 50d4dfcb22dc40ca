"""Put a prefill kernel between the planner and the merge, with scratch that is bounded from metadata alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

from infinishim.core.platform import Platform
from infinishim.kernels.attention import common
from infinishim.kernels.attention.pieces import row_words
from infinishim.kernels.attention.prefill.division import Division, Shape, cached_keys, divide
from infinishim.kernels.attention.prefill.merge import merge_split_rows
from infinishim.kernels.attention.prefill.planner import plan_units
from infinishim.kernels.attention.prefill.schedule import reset_counter, schedule_words
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.early_launch import early_launch_options
from infinishim.kernels.launch import Launch, Steps, padded
from infinishim.kernels.profiles import profile_of
from infinishim.kernels.scratch import scratch_spec, with_scratch

_PLANNERS = ((16, 64), (256, 256))
"""For a small batch and for any other: the sequences that are sorted at once, and the threads."""
_MERGERS = 16
"""Programs of the merge, per multiprocessor."""

Attend = Callable[[dict[str, Any]], Launch]
"""Builds the main launch from the arguments that the kernels share."""

_seen: set[tuple[object, bool]] = set()


def planned(op: AttentionProblem, platform: Platform, shape: Shape, attend: Attend, *others: Attend) -> Steps:
    """The launches of a prefill.

    The first call of a kind also compiles what it goes without, `others` too, so that no later size compiles anything.
    """
    division, device, early = divide(op, shape), op.q.device, early_launch_options(platform)
    units = division.slots + division.spare_units
    size = schedule_words(op.batch, units) + division.piece_tokens * op.heads * row_words(op.value_dim)
    scratch = scratch_spec((size,), "float32", device, op.tensors)
    arguments = {
        **common.query_arguments(op), **common.key_arguments(op, platform), **common.score_arguments(op),
        "scratch": scratch, "most_units": units, "even_pieces": division.pieces, "EARLY": bool(early),
    }  # fmt: skip
    main = attend(arguments)
    small, large = (partial(_plan, op, platform, shape, division, arguments, *each) for each in _PLANNERS)
    merge = partial(_merge, op, platform, division, arguments)
    options = {"num_warps": 1, **early}
    reset = partial(Launch, reset_counter, (1,), device, options=options, scratch=scratch, EARLY=bool(early))
    if (main.compiled, op.batch_invariant) not in _seen:
        for build in (small, large, merge, reset, *(partial(other, arguments) for other in others)):
            build()
        _seen.add((main.compiled, op.batch_invariant))
    launches = [main, merge()] if division.piece_tokens else [main]
    if not division.pieces:
        launches.insert(0, small() if op.batch <= _PLANNERS[0][0] else large())
    elif shape.draws and units > shape.workers:
        launches.insert(0, reset())
    return with_scratch(scratch, *launches)


def _plan(
    op: AttentionProblem, platform: Platform, shape: Shape, division: Division, arguments: dict[str, Any],
    sequences: int, threads: int,
) -> Launch:  # fmt: skip
    return Launch(
        plan_units, (min(-(-arguments["most_units"] // threads), platform.multiprocessors or 1),), op.q.device,
        options={"num_warps": profile_of(platform).warps(threads), "num_stages": 1, **early_launch_options(platform)},
        **{name: value for name, value in arguments.items() if name in plan_units.arg_names},
        workers=shape.workers, slots=division.slots, spare_units=division.spare_units,
        piece_tokens=division.piece_tokens, group=op.group, kv_heads=op.kv_heads, rows=shape.rows,
        block_keys=shape.keys, cached_keys=cached_keys(op), INVARIANT=op.batch_invariant, WIDTH=sequences,
        AT_ONCE=threads,
    )  # fmt: skip


def _merge(op: AttentionProblem, platform: Platform, division: Division, arguments: dict[str, Any]) -> Launch:
    block_dv = min(padded(op.value_dim), 128)
    parts, rows = -(-op.value_dim // block_dv), min(op.query_tokens, division.piece_tokens) * op.heads
    return Launch(
        merge_split_rows, (min(rows, -(-_MERGERS * (platform.multiprocessors or 1) // parts)), parts), op.q.device,
        options={"num_warps": 1, "num_stages": 1, **early_launch_options(platform)},
        **{name: value for name, value in arguments.items() if name in merge_split_rows.arg_names},
        HEADS=op.heads, BLOCK_DV=block_dv,
    )  # fmt: skip
