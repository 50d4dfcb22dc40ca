"""The choice of tokens and of experts."""

from torch import Tensor

from infinishim.dispatch.arguments import REQUIRED
from infinishim.kernels.sampling import traceable_seed
from infinishim.routing.operators.sampling import (
    RANDOM_SAMPLE,
    TOP_K_TOP_P_SAMPLE,
    TOP_K_TOP_P_SAMPLER,
    TOP_K_TOP_P_SAMPLING_FROM_LOGITS,
    TOPK_SOFTMAX,
    TOPKSOFTMAX,
)


def random_sample_infinilm(
    logits: Tensor,
    random_val: float,
    topp: float,
    topk: int,
    temperature: float,
    out: Tensor,
    *,
    stream: int | None = None,
    implementation_index: int | None = None,
) -> None:
    """Write the token of 1-D `logits` at `random_val`. `topp` is a share of the whole vocabulary."""
    RANDOM_SAMPLE.call((logits, random_val, topp, topk, temperature, out), stream, implementation_index)


def top_k_top_p_sample_infinilm(
    logits: Tensor,
    k: Tensor | None = None,
    p: Tensor | None = None,
    seed: int = REQUIRED,
    offset: int = REQUIRED,
    out: Tensor = REQUIRED,
    *,
    stream: int | None = None,
    implementation_index: int | None = None,
) -> None:
    """Draw a token per row of `logits`: top-k, then top-p over those kept. `k` and `p` may be on the CPU."""
    TOP_K_TOP_P_SAMPLE.call((logits, k, p, traceable_seed(seed), offset, out), stream, implementation_index)


def topksoftmax_infinilm(
    input: Tensor,
    topk: int,
    norm: bool,
    values: Tensor,
    indices: Tensor,
    *,
    stream: int | None = None,
    implementation_index: int | None = None,
) -> None:
    """The `topk` largest softmax probabilities of each row, ties to the lower index; `norm` rescales to 1."""
    TOPKSOFTMAX.call((input, topk, norm, values, indices), stream, implementation_index)


def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    indices: Tensor | None = None,
    filter_apply_order: str = REQUIRED,
    deterministic: bool = REQUIRED,
    check_nan: bool = REQUIRED,
    seed: int | None = None,
    offset: int | None = None,
    out: Tensor = REQUIRED,
    *,
    stream: int | None = None,
    implementation_index: int | None = None,
) -> None:
    """Draw a token per row of `logits`: top-k, then top-p. Without `seed`, torch's generator draws."""
    args = logits, top_k, top_p, indices, filter_apply_order, deterministic, check_nan, seed, offset, out
    TOP_K_TOP_P_SAMPLING_FROM_LOGITS.call(args, stream, implementation_index)


def top_k_top_p_sampler(
    logits: Tensor,
    k: Tensor | None = None,
    p: Tensor | None = None,
    out: Tensor = REQUIRED,
    *,
    stream: int | None = None,
    implementation_index: int | None = None,
) -> None:
    """Draw a token per row of `logits` with torch's generator: top-k, then top-p over those kept."""
    TOP_K_TOP_P_SAMPLER.call((logits, k, p, out), stream, implementation_index)


def topk_softmax(
    gating_output: Tensor,
    bias: Tensor | None = None,
    is_padding: Tensor | None = None,
    renormalize: bool = REQUIRED,
    topk_weights: Tensor = REQUIRED,
    topk_indices: Tensor = REQUIRED,
    token_expert_indices: Tensor = REQUIRED,
    *,
    stream: int | None = None,
    implementation_index: int | None = None,
) -> None:
    """Each token's most probable experts. `bias` sways the choice only; padded tokens get index -1."""
    args = gating_output, bias, is_padding, renormalize, topk_weights, topk_indices, token_expert_indices
    TOPK_SOFTMAX.call(args, stream, implementation_index)
