"""Top-k, top-p sampling without a sort, in five launches. `survey.py`, `marking.py` and `draw.py` say how."""

from typing import Any

import torch

from infinishim.core.call import LiveValue
from infinishim.core.platform import Platform
from infinishim.core.specs import TensorSpec
from infinishim.core.views import Arguments, Runner
from infinishim.kernels.early_launch import early_launch_options
from infinishim.kernels.floats import has_libdevice
from infinishim.kernels.launch import Launch, Steps, last_stride, stride_unit
from infinishim.kernels.profiles import profile_of
from infinishim.kernels.sampling.draw import draw_tokens
from infinishim.kernels.sampling.marking import SEARCHES, bound_searches, mark_ranges
from infinishim.kernels.sampling.randomness import stream_start
from infinishim.kernels.sampling.sorting import uploaded
from infinishim.kernels.sampling.survey import BINS, FEW, GROUP, LONGEST_CHUNK, fill_histogram, find_maxima
from infinishim.kernels.scratch import scratch_spec

_SURVEY_THREADS = 256
_GROUPS = 256
"""Groups to a program of `find_maxima` or `mark_ranges`."""
_TILE = 4096
"""Tokens that `fill_histogram` takes at a time."""
_PER_MULTIPROCESSOR = 4
"""Programs of `fill_histogram` to aim for."""
_DRAW_THREADS = 512


def prepare(
    logits: TensorSpec,
    k: TensorSpec | None,
    p: TensorSpec | None,
    seed: LiveValue | None,
    offset: LiveValue | None,
    out: TensorSpec,
    platform: Platform,
) -> Runner:
    given = 1 + max(each.position for each in (logits, k, p, seed, offset, out) if each)
    rows, device = logits.shape[0], torch.device(logits.device)
    on_host = [spec.position for spec in (k, p) if spec and spec.device != logits.device]
    k, p = (spec._replace(strides=(1,) * spec.ndim) if spec and spec.position in on_host else spec for spec in (k, p))
    launches = _launches(logits, k, p, out, given, platform)
    no_shares = torch.empty(0, dtype=torch.float64, device=device)

    def run(args: Arguments) -> None:
        start = stream_start(args[seed.position] if seed else None, args[offset.position] if offset else None)
        values = list(args[:given])
        for position in on_host:
            values[position] = uploaded(args[position], device)
        if start is None:
            launches((*values, 0, 0, torch.rand(rows, dtype=torch.float64, device=device)))
        else:
            launches((*values, 1, start, no_shares))

    return run


def _step(limits: TensorSpec | None) -> int | None:
    return None if limits is None else limits.strides[0] if limits.numel > 1 else 0


def _launches(
    logits: TensorSpec,
    k: TensorSpec | None,
    p: TensorSpec | None,
    out: TensorSpec,
    given: int,
    platform: Platform,
) -> Runner:
    """Behind the caller's `given` arguments, they take `seeded`, `start` and `shares` of `share_of`."""
    (rows, vocabulary), device = logits.shape, logits.device
    profile, early, multiprocessors = (
        profile_of(platform),
        early_launch_options(platform),
        platform.multiprocessors or 2,
    )
    unit = stride_unit(logits)
    unit = 1 if vocabulary % unit else unit
    groups = -(-vocabulary // GROUP.value)
    maxima_groups = -(-groups // GROUP.value)
    drawing = min(rows, multiprocessors)
    shares = TensorSpec("shares", given + 2, (rows,), (1,), "float64", 8, device)
    maxima = scratch_spec((rows, maxima_groups, GROUP.value), "float32", device, [shares])
    histogram = scratch_spec((rows, BINS.value), "int64", device, [maxima])
    ranges = scratch_spec((rows, SEARCHES.value, 2), "float32", device, [histogram])
    marks = scratch_spec((rows, SEARCHES.value, groups), "int32", device, [ranges])
    lists = scratch_spec((drawing, 3, max(vocabulary, FEW.value)), "int32", device, [marks])
    tiles = -(-vocabulary // _TILE)
    tiles_each = min(-(-rows * tiles // (_PER_MULTIPROCESSOR * multiprocessors)), LONGEST_CHUNK // _TILE)
    every: dict[str, Any] = {"units": vocabulary // unit, "UNIT": unit, "EARLY": bool(early)}
    source: dict[str, Any] = {
        "logits": logits, "logits_row": logits.strides[0] // unit, "logits_step": last_stride(logits),
    }  # fmt: skip
    survey: dict[str, Any] = {"maxima": maxima, "maxima_groups": maxima_groups, "histogram": histogram}
    top_k: dict[str, Any] = {"k": k, "k_step": _step(k)}
    limits: dict[str, Any] = {
        **top_k, "p": p, "p_step": _step(p),
        "seeded": LiveValue("seeded", given), "start": LiveValue("start", given + 1), "shares": shares,
    }  # fmt: skip
    many, one = ({"num_warps": profile.warps(threads), **early} for threads in (_SURVEY_THREADS, _DRAW_THREADS))
    by_groups, libdevice = (rows * -(-groups // _GROUPS),), has_libdevice(platform)
    launches = (
        Launch(find_maxima, by_groups, device, options=many, **every, **source, **survey, GROUPS=_GROUPS),
        Launch(
            fill_histogram, (rows, -(-tiles // tiles_each)), device, options=many, **every, **source, **survey, **top_k,
            tiles=tiles_each, TILE=_TILE, SHARED=not profile.portable, LIBDEVICE=libdevice,
        ),
        Launch(bound_searches, (rows,), device, options=one, **every, **survey, **limits, ranges=ranges),
        Launch(
            mark_ranges, by_groups, device, options=many, **every, **source, **top_k,
            ranges=ranges, marks=marks, GROUPS=_GROUPS,
        ),
        Launch(
            draw_tokens, (drawing,), device, options=one, **every, **source, **survey, **limits,
            rows=rows, out=out, out_step=out.strides[0], marks=marks, lists=lists,
            THREADS=_DRAW_THREADS, LIBDEVICE=libdevice,
        ),
    )  # fmt: skip
    return Steps(launches, [maxima, histogram, ranges, marks, lists])
