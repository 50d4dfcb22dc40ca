"""The dense layers of a transformer, in plain torch. Each writes its first argument, which is validated already."""

import torch
from torch import Tensor
from torch.nn import functional


def add(out: Tensor, input: Tensor, other: Tensor) -> None:
    torch.add(input, other, out=out)


def mul(out: Tensor, input: Tensor, other: Tensor | float) -> None:
    torch.mul(input, other, out=out)


def matmul(out: Tensor, input: Tensor, other: Tensor, alpha: float) -> None:
    """`alpha` scales the sum before that is rounded, so half precision overflows only if the result does."""
    batch = out.shape[:-2]
    left, right = (each.expand(*batch, -1, -1).reshape(batch.numel(), *each.shape[-2:]) for each in (input, other))
    _store(out, torch.baddbmm(out.new_empty(()), left, right, beta=0, alpha=alpha))


def linear(out: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None, alpha: float) -> None:
    rows = input.reshape(input.shape[:-1].numel(), input.shape[-1])
    start = out.new_empty(()) if bias is None else bias
    _store(out, torch.addmm(start, rows, weight.T, beta=int(bias is not None), alpha=alpha))


def embedding(out: Tensor, input: Tensor, weight: Tensor) -> None:
    _store(out, functional.embedding(input.to(weight.device), weight))


def rms_norm(out: Tensor, input: Tensor, weight: Tensor, eps: float) -> None:
    wide = torch.promote_types(input.dtype, torch.float32)
    _store(out, functional.rms_norm(input.to(wide), weight.shape, weight.to(wide), eps))


def silu(out: Tensor, input: Tensor) -> None:
    torch.ops.aten.silu.out(input, out=out)


def rotary_tables(positions: int, size: int, theta: float) -> tuple[Tensor, Tensor]:
    """Sines and cosines, (positions, size / 2), in float64 on the CPU."""
    exponents = torch.arange(0, size, 2, dtype=torch.float64, device="cpu") / size
    angles = torch.arange(positions, dtype=torch.float64, device="cpu").outer(theta**-exponents)
    return angles.sin(), angles.cos()


def _store(out: Tensor, result: Tensor) -> None:
    """Through a temporary, as `out` may be an input too."""
    out.copy_(result.view(out.shape))
