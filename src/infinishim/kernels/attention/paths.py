"""Which of the slower paths an everyday attention call takes on a device."""

import torch

from infinishim.core.platform import Platform
from infinishim.dispatch.arguments import describe
from infinishim.kernels.attention import hopper, select
from infinishim.kernels.attention.problem import AttentionProblem


def slower_paths(device: str, platform: Platform) -> list[str]:
    """Why a half-precision decode or prefill with heads of 128 is not as fast here as it can be; empty if both are."""
    paths = [] if hopper.is_hopper(platform) else ["runs the portable kernels: the faster one needs a Hopper GPU"]
    for queries in (1, 128):
        q, cache = (torch.empty(1, tokens, 8, 128, dtype=torch.float16, device=device) for tokens in (queries, 256))
        op = AttentionProblem(
            describe("q", 0, q), describe("k", 1, cache), describe("v", 2, cache), describe("out", 3, q), scale=1.0
        )
        paths += [note.message for note in select.notes(op, platform)]
    return list(dict.fromkeys(paths))
