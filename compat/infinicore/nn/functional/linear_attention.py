"""Linear attention.

Request i reads slot `initial_state_indices[i]` of the state and overwrites slot `final_state_indices[i]`.
Without indices the state has one row per request and is left as it is.
"""

import torch

from infinishim.compat.infinicore._calls import AnyTensor, allocate, shape_of, submit
from infinishim.core.errors import InvalidCallError
from infinishim.routing.operators.linear import (
    CAUSAL_CONV1D,
    CHUNK_GATED_DELTA_RULE,
    GATING,
    RECURRENT_GATED_DELTA_RULE,
)


def causal_conv1d(
    qkv: AnyTensor,
    conv_state: AnyTensor,
    weight: AnyTensor,
    bias: AnyTensor | None = None,
    *,
    cu_seqlens: AnyTensor | None = None,
    initial_state_indices: AnyTensor | None = None,
    final_state_indices: AnyTensor | None = None,
) -> AnyTensor:
    """Convolve qkv (batch, tokens, channels), after `conv_state` (slots, channels, width - 1), with `weight`."""
    out = allocate(qkv, shape_of(qkv))
    submit(CAUSAL_CONV1D, (qkv, conv_state, weight, bias, cu_seqlens, initial_state_indices, final_state_indices, out))
    return out


def recurrent_gated_delta_rule(
    q: AnyTensor,
    k: AnyTensor,
    v: AnyTensor,
    g: AnyTensor,
    beta: AnyTensor,
    initial_state: AnyTensor,
    *,
    initial_state_indices: AnyTensor | None = None,
    final_state_indices: AnyTensor | None = None,
    use_qk_l2norm: bool = False,
) -> AnyTensor:
    """One token per request. The token axis of q, k and v is optional; the result is (batch, 1, heads, value_dim)."""
    shape = shape_of(v)
    out = allocate(q, (shape[0], 1, *shape[1:]) if len(shape) == 3 else shape)
    args = q, k, v, g, beta, initial_state, initial_state_indices, final_state_indices, use_qk_l2norm, out
    submit(RECURRENT_GATED_DELTA_RULE, args)
    return out


def chunk_gated_delta_rule(
    q: AnyTensor,
    k: AnyTensor,
    v: AnyTensor,
    g: AnyTensor,
    beta: AnyTensor,
    initial_state: AnyTensor,
    *,
    cu_seqlens: AnyTensor | None = None,
    initial_state_indices: AnyTensor | None = None,
    final_state_indices: AnyTensor | None = None,
    use_qk_l2norm: bool = False,
    chunk_size: int = 64,
) -> AnyTensor:
    """Any number of tokens per request. The result has v's shape, (batch, tokens, heads, value_dim)."""
    out = allocate(q, shape_of(v))
    indices = cu_seqlens, initial_state_indices, final_state_indices
    submit(CHUNK_GATED_DELTA_RULE, (q, k, v, g, beta, initial_state, *indices, use_qk_l2norm, chunk_size, out))
    return out


def fused_gated_delta_net_gating(
    A_log: AnyTensor,
    a: AnyTensor,
    b: AnyTensor,
    dt_bias: AnyTensor,
    beta: float = 1.0,
    threshold: float = 20.0,
    *,
    out: tuple[AnyTensor, AnyTensor] | None = None,
) -> tuple[AnyTensor, AnyTensor]:
    """The delta rule's g and beta, in float32, from a and b (batch, tokens, heads). `out` is a pair to write."""
    if out is None:
        out = allocate(a, shape_of(a), torch.float32), allocate(a, shape_of(a), torch.float32)
    elif not isinstance(out, (tuple, list)) or len(out) != 2:
        raise InvalidCallError(
            f"fused_gated_delta_net_gating: out is this {type(out).__name__}; needs a pair of tensors (g, beta_output)"
        )
    submit(GATING, (A_log, a, b, dt_bias, beta, threshold, *out))
    return out
