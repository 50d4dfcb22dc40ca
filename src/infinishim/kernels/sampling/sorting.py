"""The samplers in torch, which sort the whole vocabulary."""

import ctypes

import torch
from torch import Tensor

from infinishim.core.expect import expect
from infinishim.dispatch.detect import is_capturing
from infinishim.kernels.sampling.randomness import stream_start, uniform
from infinishim.kernels.torch_call import widened


def _below_top(ranked: Tensor, temperature: float = 1.0) -> Tensor:
    """How far each of the sorted logits is below the first. One that equals an infinite first is not NaN."""
    top = ranked[..., :1]
    return ((ranked - top) / temperature).masked_fill_(ranked == top, 0)


def _is_greedy(random_val: float, topp: float, temperature: float) -> bool:
    return not ctypes.c_float(min(random_val, topp, temperature)).value


def core_topk(random_val: float, topp: float, topk: int, temperature: float) -> int:
    """What InfiniCore makes of `topk`: a negative one is no limit, and a greedy call does not read it."""
    expect(-(2**31) <= topk < 2**31, "topk", topk, "an integer of 32 bits")
    if _is_greedy(random_val, topp, temperature):
        return 1
    expect(topk != 0, "topk", topk, "at least 1, or -1 for no limit")
    return topk if topk > 0 else 2**31 - 1


def pick_as_core(logits: Tensor, random_val: float, topp: float, topk: int, temperature: float, out: Tensor) -> None:
    pick(logits, random_val, topp, core_topk(random_val, topp, topk, temperature), temperature, out)


def pick(logits: Tensor, random_val: float, topp: float, topk: int, temperature: float, out: Tensor) -> None:
    expect(0 < topk < 2**31, "topk", topk, "1 to 2**31 - 1")
    for name, value in (("random_val", random_val), ("topp", topp), ("temperature", temperature)):
        expect(value >= 0, name, value, "a number that is not negative")
    if topk == 1 or _is_greedy(random_val, topp, temperature):
        out.copy_(logits.argmax())
        return
    ranked, tokens = logits.sort(descending=True, stable=True)
    mass = _below_top(widened(ranked), temperature).exp_().cumsum(0)
    last = min(topk, len(logits)) - 1
    # Tensors of one element throughout: torch reads a 0-d index back to the host.
    threshold = random_val * torch.minimum(topp * mass[-1:], mass[last : last + 1])
    rank = torch.searchsorted(mass, threshold).clamp_(max=last)
    out.copy_(tokens.gather(0, rank).view(out.shape))


def uploaded(limits: Tensor, device: torch.device) -> Tensor:
    """Top-k or top-p from the CPU, contiguous on `device`."""
    capturing = is_capturing(device.type)
    expect(not capturing, "top-k or top-p", "on the cpu during graph capture", f"to be on {device}")
    # A copy from pageable memory may wait for the device, and the caller may reuse its tensor at once.
    pinned = torch.empty(limits.shape, dtype=limits.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(limits).to(device, non_blocking=True)


def _column(limits: Tensor, logits: Tensor) -> Tensor:
    """Top-k or top-p as (batch, 1) on the logits' device."""
    if limits.device != logits.device:
        limits = uploaded(limits, logits.device)
    return limits.expand(len(logits)).unsqueeze(1)


def draw(logits: Tensor, k: Tensor | None, p: Tensor | None, seed: int | None, offset: int | None, out: Tensor) -> None:
    start = stream_start(seed, offset)
    (rows, vocabulary), device = logits.shape, logits.device
    # A GPU sums in no fixed order. In float32 that would now and then change a seeded draw.
    dtype = torch.float64 if device.type in ("cpu", "cuda") else torch.float32
    ranked, tokens = logits.contiguous().sort(descending=True, stable=True)
    mass = _below_top(ranked.float()).exp_().cumsum(1, dtype=dtype)

    last = torch.full((rows, 1), vocabulary - 1, device=device)
    if k is not None:
        k = _column(k, logits)
        last = torch.where(k > 0, torch.minimum(k - 1, last), last)
    if p is not None:
        p = _column(p, logits)
        nucleus = torch.searchsorted(mass, p * mass.gather(1, last))
        last = torch.where((p > 0) & (p < 1), torch.minimum(nucleus, last), last)

    if start is None:
        share = torch.rand(rows, dtype=dtype, device=device)
    else:
        share = uniform(start, rows, device).to(dtype) * 2.0**-53
    rank = torch.searchsorted(mass, share.unsqueeze(1) * mass.gather(1, last))
    out.copy_(tokens.gather(1, torch.minimum(rank, last)).squeeze(1))
