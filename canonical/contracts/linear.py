"""Linear attention: InfiniCore's arguments in its order, and then the outputs.

More is allowed than upstream allows: any strides, any convolution width, key and value sizes that differ, and
a float32 state beside half-precision data.
"""

import math

from infinishim.core.expect import (
    MODEL_DTYPES,
    Sizes,
    expect,
    expect_dtype,
    expect_one_dtype,
    expect_together,
    expect_writable,
)
from infinishim.core.signature import Appended, AppendedTo, Input, Output
from infinishim.core.specs import TensorSpec
from infinishim.kernels.linear import CausalConv, ChunkedDeltaRule, Gating, RecurrentDeltaRule, Requests

MAX_KEY_DIM = 256


def _requests(
    sizes: Sizes,
    data: TensorSpec,
    state: TensorSpec,
    offsets: TensorSpec | None,
    reads: TensorSpec | None,
    writes: TensorSpec | None,
) -> Requests:
    expect(0 not in data.shape[2:], f"the shape of {data.name}", data.shape, "sizes of 1 or more per token")
    expect_dtype(tuple(dict.fromkeys((data.dtype, "float32"))), state)
    expect_dtype(("int32", "int64"), offsets, reads, writes)
    if offsets is not None:
        expect(sizes["batch"] == 1, f"the batch size of {data.name}", sizes["batch"], "1 with cu_seqlens")
        sizes.match(offsets, "requests+1")
    for indices in (reads, writes):
        sizes.match(indices, "batch" if offsets is None else "requests")
    requests = Requests(sizes["batch"], sizes["tokens"], state, offsets, reads, writes)
    if reads is None:
        fits = requests.slots >= requests.count if writes else requests.slots == requests.count
        needed = f"one for each of the {requests.count} requests, or initial_state_indices"
        expect(fits, f"the number of slots in {state.name}", requests.slots, needed)
    if writes is not None:
        expect_writable(state)
    return requests


def causal_conv1d(
    qkv: Input,
    conv_state: AppendedTo,
    weight: Input,
    bias: Input | None,
    cu_seqlens: Input | None,
    initial_state_indices: Input | None,
    final_state_indices: Appended | None,
    out: Output,
) -> CausalConv:
    sizes = Sizes()
    sizes.match(qkv, "batch tokens channels")
    sizes.match(conv_state, "slots channels history")
    sizes.match(weight, "channels 1 history+1")
    sizes.match(bias, "channels")
    sizes.match(out, "batch tokens channels")
    expect(sizes["history"], "the shape of weight", weight.shape, "a width of 2 or more")
    expect_one_dtype(MODEL_DTYPES, qkv, weight, bias, out)
    expect_writable(out)
    requests = _requests(sizes, qkv, conv_state, cu_seqlens, initial_state_indices, final_state_indices)
    return CausalConv(requests, out, qkv, weight.squeeze(1), bias)


def _delta_requests(
    inputs: tuple[TensorSpec, ...],
    state: TensorSpec,
    offsets: TensorSpec | None,
    reads: TensorSpec | None,
    writes: TensorSpec | None,
    out: TensorSpec,
) -> Requests:
    q, k, v, g, beta = inputs
    sizes = Sizes()
    for spec in (q, k):
        sizes.match(spec, "batch tokens key_heads key_dim")
    sizes.match(v, "batch tokens value_heads value_dim")
    for spec in (g, beta):
        sizes.match(spec, "batch tokens value_heads")
    sizes.match(state, "slots value_heads value_dim key_dim")
    sizes.match(out, "batch tokens value_heads value_dim")
    key_heads, heads, key_dim = sizes["key_heads"], sizes["value_heads"], sizes["key_dim"]
    expect(key_heads and not heads % key_heads, "the number of heads in v", heads, f"a multiple of k's {key_heads}")
    expect(0 < key_dim <= MAX_KEY_DIM, "the head size of k", key_dim, f"1 to {MAX_KEY_DIM}")
    expect_one_dtype(MODEL_DTYPES, q, k, v, out)
    expect_dtype(MODEL_DTYPES, g, beta)
    expect_writable(out)
    expect_together(initial_state_indices=reads, final_state_indices=writes)
    return _requests(sizes, v, state, offsets, reads, writes)


def recurrent_gated_delta_rule(
    q: Input,
    k: Input,
    v: Input,
    g: Input,
    beta: Input,
    initial_state: AppendedTo,
    initial_state_indices: Input | None,
    final_state_indices: Appended | None,
    use_qk_l2norm: bool,
    out: Output,
) -> RecurrentDeltaRule:
    """The inputs may come without their token axis; `out` always has it."""
    q, k, v = (spec.unsqueeze(1) if spec.ndim == 3 else spec for spec in (q, k, v))
    g, beta = (spec.unsqueeze(1) if spec.ndim == 2 else spec for spec in (g, beta))
    inputs = q, k, v, g, beta
    requests = _delta_requests(inputs, initial_state, None, initial_state_indices, final_state_indices, out)
    expect(requests.tokens == 1, "the number of tokens in q", requests.tokens, "1, or chunk_gated_delta_rule")
    return RecurrentDeltaRule(requests, out, *inputs, use_qk_l2norm)


def chunk_gated_delta_rule(
    q: Input,
    k: Input,
    v: Input,
    g: Input,
    beta: Input,
    initial_state: AppendedTo,
    cu_seqlens: Input | None,
    initial_state_indices: Input | None,
    final_state_indices: Appended | None,
    use_qk_l2norm: bool,
    chunk_size: int,
    out: Output,
) -> ChunkedDeltaRule:
    """As upstream, `chunk_size` is validated and has no other effect."""
    expect(chunk_size > 0, "chunk_size", chunk_size, "at least 1")
    inputs = q, k, v, g, beta
    requests = _delta_requests(inputs, initial_state, cu_seqlens, initial_state_indices, final_state_indices, out)
    return ChunkedDeltaRule(requests, out, *inputs, use_qk_l2norm)


def fused_gated_delta_net_gating(
    A_log: Input,
    a: Input,
    b: Input,
    dt_bias: Input,
    beta: float,
    threshold: float,
    g: Output,
    beta_output: Output,
) -> Gating:
    sizes = Sizes()
    for spec in (a, b, g, beta_output):
        sizes.match(spec, "batch tokens heads")
    for spec in (A_log, dt_bias):
        sizes.match(spec, "heads")
    expect_one_dtype(MODEL_DTYPES, a, b)
    expect_dtype(MODEL_DTYPES, A_log, dt_bias)
    expect_dtype(("float32",), g, beta_output)
    expect_writable(g, beta_output)
    expect(beta and math.isfinite(beta), "beta", beta, "a finite number other than 0")
    expect(not math.isnan(threshold), "threshold", threshold, "a number")
    return Gating(A_log, a, b, dt_bias, beta, threshold, g, beta_output)
