"""The choice of tokens and of experts."""

from typing import Any

from infinishim.canonical.contracts import sampling as canonical
from infinishim.canonical.providers.infiniops.call import Derived, unread
from infinishim.core.call import LiveValue
from infinishim.core.operation import Operation
from infinishim.core.reasons import Reason
from infinishim.core.specs import TensorSpec
from infinishim.legacy.contracts import sampling as legacy
from infinishim.routing.route import Route


def _to_sampling_from_logits(
    logits: TensorSpec,
    k: TensorSpec | None,
    p: TensorSpec | None,
    seed: LiveValue,
    offset: LiveValue,
    out: TensorSpec,
) -> Operation | list[Reason]:
    if k is None or p is None:
        return [
            Reason("missing-filter", f"{name} is None; needs a tensor", f"pass a {name} of {neutral}, which keeps all")
            for name, spec, neutral in (("k", k, "the vocabulary size"), ("p", p, "1.0"))
            if spec is None
        ]
    return canonical.top_k_top_p_sampling_from_logits(logits, k, p, None, "top_k_first", True, False, seed, offset, out)


def _to_topk_softmax(
    input: TensorSpec, topk: int, norm: bool, values: TensorSpec, indices: TensorSpec
) -> Operation | list[Reason]:
    reasons = [
        Reason(
            "not-contiguous",
            f"{spec.name} has strides {spec.strides}; needs to be contiguous",
            "pass contiguous tensors",
        )
        for spec in (input, values, indices)
        if not spec.is_contiguous
    ]
    if input.dtype == "float64":
        reasons.append(Reason("dtype", "input is float64; needs float16, bfloat16 or float32", "gate in float32"))
    # The replacement's third output would go unread, so its operation is this one, which leaves it out.
    return reasons or legacy.topksoftmax(input, topk, norm, values, indices)


def _per_row(limits: TensorSpec, rows: int) -> TensorSpec | Derived:
    """Top-k or top-p with an entry for each row. Contiguous, as Ascend's kernel refuses a stride of 0."""
    if limits.shape == (rows,):
        return limits
    return Derived(limits.as_strided((rows,), (1,)), lambda args: args[limits.position].repeat(rows))


def _as_sampling_from_logits(
    logits: TensorSpec, k: TensorSpec, p: TensorSpec, seed: LiveValue, offset: LiveValue, out: TensorSpec
) -> tuple[Any, ...]:
    rows = logits.shape[0]
    return logits, _per_row(k, rows), _per_row(p, rows), None, "top_k_first", True, False, seed, offset, out


def _as_topk_softmax(
    input: TensorSpec, topk: int, norm: bool, values: TensorSpec, indices: TensorSpec
) -> tuple[Any, ...]:
    return input, None, None, norm, values, indices, unread(indices, indices.shape, "int32")


RANDOM_SAMPLE = Route("infini.ops.random_sample_infinilm", legacy.random_sample)
TOP_K_TOP_P_SAMPLE = Route(
    "infini.ops.top_k_top_p_sample_infinilm",
    legacy.top_k_top_p_sample,
    _to_sampling_from_logits,
    respell=_as_sampling_from_logits,
)
TOPKSOFTMAX = Route("infini.ops.topksoftmax_infinilm", legacy.topksoftmax, _to_topk_softmax, respell=_as_topk_softmax)

TOP_K_TOP_P_SAMPLING_FROM_LOGITS = Route(
    "infini.ops.top_k_top_p_sampling_from_logits", canonical.top_k_top_p_sampling_from_logits
)
TOP_K_TOP_P_SAMPLER = Route("infini.ops.top_k_top_p_sampler", canonical.top_k_top_p_sampler)
TOPK_SOFTMAX = Route("infini.ops.topk_softmax", canonical.topk_softmax, indices=(0, 16))

CORE_RANDOM_SAMPLE = Route("infinicore.nn.functional.random_sample", legacy.core_random_sample)
