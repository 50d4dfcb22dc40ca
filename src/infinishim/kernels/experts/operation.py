"""Choose each token's experts, in torch and through the kernel."""

import math

import torch
from torch import Tensor

from infinishim.core.expect import MODEL_DTYPES, Sizes, expect, expect_dtype, expect_writable
from infinishim.core.operation import TritonOperation
from infinishim.core.platform import Platform
from infinishim.core.specs import TensorSpec
from infinishim.core.views import Runner
from infinishim.kernels.torch_call import FLOAT_DTYPES, TorchCall

_MOST_EXPERTS = 4096
"""What one program of the kernel holds in registers."""


class TopExperts(TorchCall, TritonOperation):
    """A call of `top_experts` that the kernel takes."""

    def prepare_triton(self, platform: Platform) -> Runner:
        from infinishim.kernels.experts.kernel import prepare

        logits, bias, is_padding, renormalize, indices, sources = self.operands
        return prepare(logits, bias, is_padding, renormalize, indices, sources, self.out, platform)


def top_experts(
    logits: TensorSpec,
    renormalize: bool,
    weights: TensorSpec,
    indices: TensorSpec,
    *,
    bias: TensorSpec | None = None,
    is_padding: TensorSpec | None = None,
    sources: TensorSpec | None = None,
) -> TorchCall:
    """The most probable experts under a float32 softmax, as many as `weights` has columns.

    `bias` sways the choice but not the weights, and ties go to the lower index. A padded token's indices are
    -1. `sources[token, rank]` becomes `rank * tokens + token`.
    """
    sizes = Sizes()
    sizes.match(logits, "tokens experts")
    sizes.match(bias, "experts")
    sizes.match(is_padding, "tokens")
    for spec in (weights, indices, sources):
        sizes.match(spec, "tokens topk")
    fits = 1 <= sizes["topk"] <= sizes["experts"]
    expect(fits, f"the shape of {weights.name}", weights.shape, f"1 to {sizes['experts']} columns")
    expect_dtype(FLOAT_DTYPES, logits)
    expect_dtype(("float32",), weights, bias)
    expect_dtype(("int32", "int64", "uint32"), indices)
    expect_dtype(("int32",), sources)
    expect_dtype(("bool", "uint8"), is_padding)
    expect_writable(weights, indices, sources)
    fused = logits.dtype in MODEL_DTYPES and sizes["experts"] <= _MOST_EXPERTS
    return (TopExperts if fused else TorchCall)(
        _choose, (logits, bias, is_padding, renormalize, indices, sources), weights
    )


def _choose(
    logits: Tensor,
    bias: Tensor | None,
    is_padding: Tensor | None,
    renormalize: bool,
    indices: Tensor,
    sources: Tensor | None,
    weights: Tensor,
) -> None:
    tokens, topk = weights.shape
    probabilities = logits.float().softmax(-1).nan_to_num_(0, 0, 0)
    scores = probabilities if bias is None else (probabilities + bias).nan_to_num_(-math.inf, math.inf, -math.inf)
    experts = scores.argsort(dim=-1, descending=True, stable=True)[:, :topk]
    chosen = probabilities.gather(1, experts)
    if renormalize:
        total = chosen.sum(-1, keepdim=True)
        chosen /= total.masked_fill_(total == 0, 1)
    if is_padding is not None:
        experts = experts.masked_fill(is_padding.bool().unsqueeze(1), -1)
    weights.copy_(chosen)
    (indices.view(torch.int32) if indices.dtype == torch.uint32 else indices).copy_(experts)
    if sources is not None:
        sources.copy_(torch.arange(topk * tokens, device=sources.device).view(topk, tokens).T)
