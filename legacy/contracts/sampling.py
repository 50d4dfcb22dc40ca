"""The legacy choice of tokens and of experts."""

from infinishim.core.expect import expect
from infinishim.core.signature import AnyDevice, Input, LiveFloat, LiveInt, Output
from infinishim.kernels.experts import top_experts
from infinishim.kernels.sampling import Sample, sample_at, sample_rows
from infinishim.kernels.torch_call import TorchCall


def random_sample(
    logits: Input, random_val: LiveFloat, topp: LiveFloat, topk: LiveInt, temperature: LiveFloat, out: Output
) -> Sample:
    return sample_at(logits, (random_val, topp, topk, temperature), out)


def core_random_sample(
    logits: Input, random_val: LiveFloat, topp: LiveFloat, topk: LiveInt, temperature: LiveFloat, out: Output
) -> Sample:
    """InfiniCore's takes values of `topk` that InfiniOps' refuses."""
    return sample_at(logits, (random_val, topp, topk, temperature), out, as_core=True)


def top_k_top_p_sample(
    logits: Input, k: AnyDevice | None, p: AnyDevice | None, seed: LiveInt, offset: LiveInt, out: Output
) -> Sample:
    return sample_rows(logits, k, p, seed, offset, out)


def topksoftmax(input: Input, topk: int, norm: bool, values: Output, indices: Output) -> TorchCall:
    operation = top_experts(input, norm, values, indices)
    expect(topk == values.shape[1], "topk", topk, f"the {values.shape[1]} columns of values")
    return operation
