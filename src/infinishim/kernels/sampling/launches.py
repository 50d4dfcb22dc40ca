"""Top-k, top-p sampling without a sort, in three launches. `survey.py` and `draw.py` say how."""

from typing import Any

import torch

from infinishim.core.call import LiveValue
from infinishim.core.platform import Platform
from infinishim.core.specs import TensorSpec
from infinishim.core.views import Arguments, Runner
from infinishim.kernels.early_launch import early_launch_options
from infinishim.kernels.floats import has_libdevice
from infinishim.kernels.launch import Launch, in_order, last_stride, stride_unit
from infinishim.kernels.profiles import profile_of
from infinishim.kernels.sampling.draw import draw_tokens
from infinishim.kernels.sampling.randomness import stream_start
from infinishim.kernels.sampling.sorting import uploaded
from infinishim.kernels.sampling.survey import BINS, FEW, GROUP, LONGEST_CHUNK, fill_histogram, find_maxima
from infinishim.kernels.scratch import scratch_spec, with_scratch

_SURVEY_THREADS = 256
_MAXIMA_GROUPS = 256
"""Groups to a program of `find_maxima`."""
_TILE = 4096
"""Tokens that `fill_histogram` takes at a time."""
_PER_MULTIPROCESSOR = 4
"""Programs of `fill_histogram` to aim for."""
_DRAW_THREADS = 512
_READ = 512
"""Groups that `draw_tokens` takes at a time when it reads a whole row."""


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
    """Behind the caller's `given` arguments, they take `seeded`, `start` and `shares` of `draw_tokens`."""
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
    lists = scratch_spec((drawing, 3, max(vocabulary, FEW.value)), "int32", device, [histogram])
    tiles = -(-vocabulary // _TILE)
    tiles_each = min(-(-rows * tiles // (_PER_MULTIPROCESSOR * multiprocessors)), LONGEST_CHUNK // _TILE)
    shared: dict[str, Any] = {
        "logits": logits, "logits_row": logits.strides[0] // unit, "logits_step": last_stride(logits),
        "units": vocabulary // unit, "maxima": maxima, "maxima_groups": maxima_groups, "histogram": histogram,
        "UNIT": unit, "EARLY": bool(early),
    }  # fmt: skip
    weighing: dict[str, Any] = {**shared, "k": k, "k_step": _step(k), "LIBDEVICE": has_libdevice(platform)}
    surveying = {"num_warps": profile.warps(_SURVEY_THREADS), **early}
    launches = in_order(
        Launch(
            find_maxima, (rows * -(-groups // _MAXIMA_GROUPS),), device, options=surveying, **shared,
            GROUPS=_MAXIMA_GROUPS,
        ),
        Launch(
            fill_histogram, (rows, -(-tiles // tiles_each)), device, options=surveying, **weighing,
            tiles=tiles_each, TILE=_TILE, SHARED=not profile.portable,
        ),
        Launch(
            draw_tokens, (drawing,), device, options={"num_warps": profile.warps(_DRAW_THREADS), **early}, **weighing,
            rows=rows, p=p, p_step=_step(p), seeded=LiveValue("seeded", given), start=LiveValue("start", given + 1),
            shares=shares, out=out, out_step=out.strides[0], lists=lists, THREADS=_DRAW_THREADS, READ=_READ,
        ),
    )  # fmt: skip
    return with_scratch(maxima, with_scratch(histogram, with_scratch(lists, launches)))
