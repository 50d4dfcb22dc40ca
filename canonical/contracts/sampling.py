"""The canonical choice of tokens and of experts."""

from infinishim.core.expect import expect
from infinishim.core.signature import AnyDevice, Input, LiveInt, Output
from infinishim.kernels.experts import top_experts
from infinishim.kernels.sampling import Sample, sample_rows
from infinishim.kernels.torch_call import TorchCall


def top_k_top_p_sampling_from_logits(
    logits: Input,
    top_k: AnyDevice,
    top_p: AnyDevice,
    indices: Input | None,
    filter_apply_order: str,
    deterministic: bool,
    check_nan: bool,
    seed: LiveInt | None,
    offset: LiveInt | None,
    out: Output,
) -> Sample:
    """Takes the options that upstream implements. A seeded draw repeats whatever `deterministic` says."""
    expect(indices is None, "indices", "given", "None; select the rows of logits instead")
    expect(filter_apply_order == "top_k_first", "filter_apply_order", repr(filter_apply_order), '"top_k_first"')
    expect(not check_nan, "check_nan", check_nan, "False, as the check would wait for the device")
    return sample_rows(logits, top_k, top_p, seed, offset, out)


def top_k_top_p_sampler(logits: Input, k: AnyDevice | None, p: AnyDevice | None, out: Output) -> Sample:
    return sample_rows(logits, k, p, None, None, out)


def topk_softmax(
    gating_output: Input,
    bias: Input | None,
    is_padding: Input | None,
    renormalize: bool,
    topk_weights: Output,
    topk_indices: Output,
    token_expert_indices: Output,
) -> TorchCall:
    return top_experts(
        gating_output, renormalize, topk_weights, topk_indices,
        bias=bias, is_padding=is_padding, sources=token_expert_indices,
    )  # fmt: skip
