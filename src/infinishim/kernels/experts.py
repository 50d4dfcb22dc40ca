"""Choose each token's experts, in torch."""

import math

import torch
from torch import Tensor

from infinishim.core.expect import Sizes, expect, expect_dtype, expect_writable
from infinishim.core.specs import TensorSpec
from infinishim.kernels.torch_call import FLOAT_DTYPES, TorchCall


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
    return TorchCall(_choose, (logits, bias, is_padding, renormalize, indices, sources), weights)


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
