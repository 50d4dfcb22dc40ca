"""Choose the Triton kernels for an attention call, from its metadata alone."""

import dataclasses
from collections.abc import Iterator

import triton

from infinishim.core.platform import Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import Runner
from infinishim.kernels.attention import append, decode, hopper
from infinishim.kernels.attention.hopper import tilings, trial
from infinishim.kernels.attention.prefill import portable
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.launch import needs_tritons_launcher
from infinishim.kernels.scratch import scratch_spec

_FEW_QUERIES = 4
"""Up to this many queries per sequence, the portable decode kernel beats the prefill one whatever the group."""
_ODD_HEADS = range(81, 128)
"""Thin tiles read long sequences with such heads more slowly, on an H200."""


def prepare(op: AttentionProblem, platform: Platform) -> Runner:
    """A runner that never syncs, and never leaves its tensors whatever the indices hold.

    A length counts as the nearest value in [0, capacity], and an offset as the nearest inside its tensor;
    a sequence whose offsets fall is empty. A page id or cache row outside the pool reads the nearest one,
    so that sequence's rows are attention over the wrong keys and other rows are unaffected. A new key
    that has no slot, or whose page or row is outside the pool, is not written.
    """
    if op.k_new is not None:
        return append.prepare(op, platform, lambda appended: _prepare_reading(appended, platform))
    return _prepare_reading(op, platform)


def notes(op: AttentionProblem, platform: Platform) -> Iterator[Reason]:
    """Why `op` gets a slower kernel or launch than the platform's best, if it does."""
    if op.k_new is not None and op.cos is not None:  # The kernel reads a turned copy of the queries.
        op = dataclasses.replace(op, q=scratch_spec(op.q.shape, op.q.dtype, op.q.device, op.tensors))
    if _is_for_hopper(op, platform):
        kernel = "decode" if _has_few_queries(op) else "prefill"
        obstacles = _obstacles(op, platform)
        for obstacle in obstacles:
            yield Reason("slower-kernel", f"runs the portable {kernel} kernel: {obstacle}")
        if tilings.is_cramped(op) and not (obstacles or hopper.is_thin(op)):
            why = f"Triton {triton.__version__} spills the registers of the larger ones; 3.6 to 3.8 do not"
            yield Reason("slower-kernel", f"runs long prefills in smaller tiles: {why}")
    if platform.vendor == "nvidia" and needs_tritons_launcher(op.q.device):
        why = f"the driver cannot take Triton {triton.__version__}'s kernels"
        yield Reason("slower-kernel", f"launches through Triton, at more host time: {why}")


def _prepare_reading(op: AttentionProblem, platform: Platform) -> Runner:
    """Keys in `op.k_new` must be in the cache, and rotary applied to the queries, before this runs."""
    if _is_for_hopper(op, platform) and not _obstacles(op, platform):
        from infinishim.kernels.attention.hopper import launches

        return launches.prepare(op, platform)
    return decode.prepare(op, platform, op.most_queries) if _has_few_queries(op) else portable.prepare(op, platform)


def _is_for_hopper(op: AttentionProblem, platform: Platform) -> bool:
    """The portable decode kernel is faster for one query in a large group, and for some sizes of head."""
    if hopper.is_thin(op):
        return hopper.is_hopper(platform) and not (op.k.itemsize == 2 and op.head_dim in _ODD_HEADS)
    return hopper.is_hopper(platform) and (op.most_queries > 1 or op.batch_invariant)


def _obstacles(op: AttentionProblem, platform: Platform) -> list[str]:
    return list(hopper.obstacles(op)) or list(filter(None, [trial.fault(op, platform)]))


def _has_few_queries(op: AttentionProblem) -> bool:
    """The two portable kernels round differently, so under `batch_invariant` the prefill one takes every call."""
    queries = op.most_queries
    return not op.batch_invariant and (queries <= _FEW_QUERIES or queries * op.group <= decode.MAX_ROWS)
