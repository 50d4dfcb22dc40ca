"""Let attention run where autograd is on, and make a backward pass through it an error rather than a lost gradient."""

from typing import Any

import torch
from torch import Tensor


# An operator, because torch.compile traces the backward pass even of a program that never runs it.
@torch.library.custom_op("infinishim::refuse_backward", mutates_args=())
def _refuse_backward(gradient: Tensor) -> Tensor:
    raise NotImplementedError(
        "infinishim's attention is forward only, and a backward pass has reached it; "
        "train with the real flash-attn, or with another attn_implementation"
    )


@_refuse_backward.register_fake
def _(gradient: Tensor) -> Tensor:
    return gradient.new_empty(())


class _DependsOn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, source: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = source.shape, source.dtype
        # The compiler takes no output that aliases an input, and elides the copy.
        return result.clone() if torch.compiler.is_compiling() else result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        refused = _refuse_backward(gradient)
        return refused.expand_as(gradient), refused.to(ctx.dtype).expand(ctx.shape)


def tracked(*inputs: Any) -> list[Tensor]:
    """Those of `inputs` whose gradients autograd would want."""
    if not torch.is_grad_enabled():
        return []
    return [tensor for tensor in inputs if isinstance(tensor, Tensor) and tensor.requires_grad]


def without_backward(result: Tensor, sources: list[Tensor]) -> Tensor:
    """`result`, computed from `sources` outside autograd, joined to them by a node that raises."""
    for source in sources:
        result = _DependsOn.apply(result, source)
    return result
