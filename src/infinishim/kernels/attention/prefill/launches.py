"""Put a prefill kernel between the planner and a merge, with scratch that is bounded from metadata alone."""

from collections.abc import Callable
from typing import Any

from infinishim.core.platform import Platform
from infinishim.kernels.attention import common
from infinishim.kernels.attention.merge import merge_launch
from infinishim.kernels.attention.pieces import row_words
from infinishim.kernels.attention.prefill.division import Division, Shape, cached_keys, divide
from infinishim.kernels.attention.prefill.merge import merge_split_rows
from infinishim.kernels.attention.prefill.planner import plan_units
from infinishim.kernels.attention.prefill.schedule import PLANNED, WAVE, WHOLE, reset_counter, schedule_words
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.early_launch import early_launch_options
from infinishim.kernels.launch import Launch, Steps, padded
from infinishim.kernels.profiles import profile_of
from infinishim.kernels.scratch import scratch_spec, with_scratch

_PLANNERS = ((16, 64), (64, 256), (256, 256))
"""For ever larger batches: the sequences that are sorted at once, and the threads."""
_MERGERS = 16
"""Programs of the merge, per multiprocessor."""


def planned(
    op: AttentionProblem, platform: Platform, shape: Shape, attend: Callable[[dict[str, Any]], Launch]
) -> Steps:
    """The launches of a prefill. `attend` builds the main one, from the arguments that the kernels share."""
    division = divide(op, shape)
    arguments = _arguments(op, platform, shape, division)
    launches = [attend(arguments)]
    if division.way == WAVE.value:
        launches.append(_wave_merge(op, platform, shape, arguments))
    elif division.piece_tokens:
        launches.append(_merge(op, platform, division, arguments))
    if division.way == PLANNED.value:
        planner = next((each for each in _PLANNERS if op.batch <= each[0]), _PLANNERS[-1])
        launches.insert(0, _plan(op, platform, shape, division, arguments, *planner))
    elif arguments["scratch"].numel and division.way == WHOLE.value:
        launches.insert(0, _reset(op, platform, arguments))
    return with_scratch(arguments["scratch"], *launches)


def build_helpers(op: AttentionProblem, platform: Platform, shape: Shape) -> None:
    """Build every launch that `planned` may put around the main one."""
    division = divide(op, shape)
    arguments = _arguments(op, platform, shape, division)
    for planner in _PLANNERS:
        _plan(op, platform, shape, division, arguments, *planner)
    _merge(op, platform, division, arguments)
    _wave_merge(op, platform, shape, arguments)
    _reset(op, platform, arguments)


def _arguments(op: AttentionProblem, platform: Platform, shape: Shape, division: Division) -> dict[str, Any]:
    units = division.slots + division.spare_units
    size = schedule_words(op.batch, units) + division.piece_tokens * op.heads * row_words(op.value_dim)
    if division.way == WHOLE.value and not (shape.draws and units > shape.workers):
        size = 0
    return {
        **common.query_arguments(op), **common.key_arguments(op, platform), **common.score_arguments(op),
        "scratch": scratch_spec((size,), "float32", op.q.device, op.tensors), "most_units": units,
        "way": division.way, "leads": division.spare_units * (division.way == WHOLE.value),
        "EARLY": bool(early_launch_options(platform)),
    }  # fmt: skip


def _reset(op: AttentionProblem, platform: Platform, arguments: dict[str, Any]) -> Launch:
    options = {"num_warps": 1, **early_launch_options(platform)}
    return Launch(
        reset_counter, (1,), op.q.device, options=options, scratch=arguments["scratch"], EARLY=arguments["EARLY"]
    )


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


def _wave_merge(op: AttentionProblem, platform: Platform, shape: Shape, arguments: dict[str, Any]) -> Launch:
    rows, notes_at = 2 * min(shape.rows, op.most_queries * op.group), schedule_words(op.batch, 0)
    return merge_launch(op, platform, arguments["scratch"], notes_at, arguments["most_units"], rows)


def _merge(op: AttentionProblem, platform: Platform, division: Division, arguments: dict[str, Any]) -> Launch:
    block_dv = min(padded(op.value_dim), 128)
    parts, rows = -(-op.value_dim // block_dv), min(op.query_tokens, division.piece_tokens) * op.heads
    return Launch(
        merge_split_rows, (min(rows, -(-_MERGERS * (platform.multiprocessors or 1) // parts)), parts), op.q.device,
        options={"num_warps": 1, "num_stages": 1, **early_launch_options(platform)},
        **{name: value for name, value in arguments.items() if name in merge_split_rows.arg_names},
        HEADS=op.heads, BLOCK_DV=block_dv, INVARIANT=op.batch_invariant,
    )  # fmt: skip
