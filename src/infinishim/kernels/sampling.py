"""Pick tokens from logits, in torch. Nothing here waits for the device."""

import ctypes
import random

import torch
from torch import Tensor

from infinishim.core.call import LiveValue
from infinishim.core.expect import Sizes, expect, expect_dtype, expect_writable
from infinishim.core.specs import TensorSpec
from infinishim.dispatch.detect import is_capturing
from infinishim.kernels.torch_call import FLOAT_DTYPES, INTEGER_DTYPES, TorchCall, widened

# The constants of SplitMix64.
_GAMMA = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


class Sample(TorchCall):
    """A sampler: two correct ones may pick different tokens."""

    comparable = False


def _expect_tokens(logits: TensorSpec, out: TensorSpec) -> None:
    expect_dtype(FLOAT_DTYPES, logits)
    expect_dtype(INTEGER_DTYPES, out)
    expect_writable(out)
    vocabulary = logits.shape[-1]
    expect(vocabulary, f"the shape of {logits.name}", logits.shape, "at least one token")
    fits = vocabulary - 1 <= torch.iinfo(getattr(torch, out.dtype)).max
    expect(fits, out.name, out.dtype, f"a dtype that holds token {vocabulary - 1}")


def sample_at(logits: TensorSpec, scalars: tuple[LiveValue, ...], out: TensorSpec) -> Sample:
    """One token, at the caller's random number. `scalars` are that number, top-p, top-k and the temperature."""
    Sizes().match(logits, "vocabulary")
    expect(out.numel == 1, f"the shape of {out.name}", out.shape, "one element")
    _expect_tokens(logits, out)
    return Sample(_pick, (logits, *scalars), out)


def sample_rows(
    logits: TensorSpec,
    k: TensorSpec | None,
    p: TensorSpec | None,
    seed: LiveValue | None,
    offset: LiveValue | None,
    out: TensorSpec,
) -> Sample:
    """One token per row: top-k, then top-p over what is left, then a draw."""
    sizes = Sizes()
    sizes.match(logits, "batch vocabulary")
    sizes.match(out, "batch")
    for spec in filter(None, (k, p)):
        fits = spec.shape in ((), (1,), out.shape)
        expect(fits, f"the shape of {spec.name}", spec.shape, f"(1,) or {out.shape}")
        expect(spec.device in ("cpu", logits.device), spec.name, f"on {spec.device}", f"cpu or {logits.device}")
    expect_dtype(("int32", "int64"), k)
    expect_dtype(FLOAT_DTYPES, p)
    _expect_tokens(logits, out)
    return Sample(_draw, (logits, k, p, seed, offset), out)


def _below_top(ranked: Tensor, temperature: float = 1.0) -> Tensor:
    """How far each of the sorted logits is below the first. One that equals an infinite first is not NaN."""
    top = ranked[..., :1]
    return ((ranked - top) / temperature).masked_fill_(ranked == top, 0)


def _pick(logits: Tensor, random_val: float, topp: float, topk: int, temperature: float, out: Tensor) -> None:
    expect(0 < topk < 2**31, "topk", topk, "1 to 2**31 - 1")
    for name, value in (("random_val", random_val), ("topp", topp), ("temperature", temperature)):
        expect(value >= 0, name, value, "a number that is not negative")
    if topk == 1 or not ctypes.c_float(min(random_val, topp, temperature)).value:
        out.copy_(logits.argmax())
        return
    ranked, tokens = logits.sort(descending=True, stable=True)
    mass = _below_top(widened(ranked), temperature).exp_().cumsum(0)
    last = min(topk, len(logits)) - 1
    # Tensors of one element throughout: torch reads a 0-d index back to the host.
    threshold = random_val * torch.minimum(topp * mass[-1:], mass[last : last + 1])
    rank = torch.searchsorted(mass, threshold).clamp_(max=last)
    out.copy_(tokens.gather(0, rank).view(out.shape))


def _as_int64(value: int) -> int:
    """The signed integer with the same lowest 64 bits."""
    return (value + 2**63) % 2**64 - 2**63


def traceable_seed(seed: int) -> int:
    """Under torch.compile, whose integers are signed, the negative seed that gives the same draws."""
    return seed - 2**64 if torch.compiler.is_compiling() and 2**63 <= seed < 2**64 else seed


def _uniform(seed: int, offset: int, rows: int, device: torch.device) -> Tensor:
    """Numbers `offset` onwards of the seed's stream, as integers below 2**53. The same on every device."""
    start = random.Random(seed % 2**64).getrandbits(64) + offset * _GAMMA
    bits = torch.arange(rows, device=device).mul_(_as_int64(_GAMMA)).add_(_as_int64(start))
    for shift, factor in _ROUNDS:
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * _as_int64(factor)
    return (bits >> 11) & (2**53 - 1)


def _column(limits: Tensor, logits: Tensor) -> Tensor:
    """Top-k or top-p as (batch, 1) on the logits' device."""
    if limits.device != logits.device:
        capturing = is_capturing(logits.device.type)
        expect(not capturing, "top-k or top-p", "on the cpu during graph capture", f"to be on {logits.device}")
        # A copy from pageable memory may wait for the device, and the caller may reuse its tensor at once.
        pinned = torch.empty(limits.shape, dtype=limits.dtype, device="cpu", pin_memory=True)
        limits = pinned.copy_(limits).to(logits.device, non_blocking=True)
    return limits.expand(len(logits)).unsqueeze(1)


def _draw(
    logits: Tensor, k: Tensor | None, p: Tensor | None, seed: int | None, offset: int | None, out: Tensor
) -> None:
    expect(seed is None or -(2**63) <= seed < 2**64, "seed", seed, "an integer of 64 bits")
    expect(offset is None or 0 <= offset < 2**64, "offset", offset, "0 to 2**64 - 1")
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

    if seed is None:
        share = torch.rand(rows, dtype=dtype, device=device)
    else:
        share = _uniform(seed, offset or 0, rows, device).to(dtype) * 2.0**-53
    rank = torch.searchsorted(mass, share.unsqueeze(1) * mass.gather(1, last))
    out.copy_(tokens.gather(1, torch.minimum(rank, last)).squeeze(1))
