"""Sampling with the caller's own random number."""

import torch

from infinishim.compat.infinicore._calls import AnyTensor, allocate, submit
from infinishim.routing.operators.sampling import CORE_RANDOM_SAMPLE


def random_sample(
    logits: AnyTensor,
    random_val: float,
    topp: float,
    topk: int,
    temperature: float,
    *,
    out: AnyTensor | None = None,
) -> AnyTensor:
    """Pick an index of `logits`, (vocabulary,). A negative `topk` is no limit.

    Returns `out`, or a new 0-d int32 tensor.
    """
    if out is None:
        out = allocate(logits, (), torch.int32)
    submit(CORE_RANDOM_SAMPLE, (logits, random_val, topp, topk, temperature, out), queued=False)
    return out
