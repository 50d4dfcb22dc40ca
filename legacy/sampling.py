"""The legacy choice of tokens and of experts."""

from torch import Tensor

from infinishim.dispatch.arguments import REQUIRED
from infinishim.kernels.sampling import traceable_seed
from infinishim.legacy.contracts import sampling
from infinishim.legacy.operator import legacy_dispatcher

_RANDOM_SAMPLE = legacy_dispatcher(sampling.random_sample)
_TOP_K_TOP_P_SAMPLE = legacy_dispatcher(sampling.top_k_top_p_sample)
_TOPKSOFTMAX = legacy_dispatcher(sampling.topksoftmax)


def random_sample_infinilm(
    logits: Tensor, random_val: float, topp: float, topk: int, temperature: float, out: Tensor
) -> None:
    """Write the token of 1-D `logits` at `random_val`. `topp` is a share of the whole vocabulary."""
    _RANDOM_SAMPLE.call((logits, random_val, topp, topk, temperature, out))


def top_k_top_p_sample_infinilm(
    logits: Tensor,
    k: Tensor | None = None,
    p: Tensor | None = None,
    seed: int = REQUIRED,
    offset: int = REQUIRED,
    out: Tensor = REQUIRED,
) -> None:
    """Draw a token per row of `logits`: top-k, then top-p over those kept. `k` and `p` may be on the CPU."""
    _TOP_K_TOP_P_SAMPLE.call((logits, k, p, traceable_seed(seed), offset, out))


def topksoftmax_infinilm(input: Tensor, topk: int, norm: bool, values: Tensor, indices: Tensor) -> None:
    """The `topk` largest softmax probabilities of each row, ties to the lower index; `norm` rescales to 1."""
    _TOPKSOFTMAX.call((input, topk, norm, values, indices))
