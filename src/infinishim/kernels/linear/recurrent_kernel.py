"""One step of the gated delta rule as a Triton kernel: a program updates some rows of one head's state in place.

The state is read once and written once, and nothing else of any size moves.
"""

import triton
import triton.language as tl

from infinishim.core.platform import Platform
from infinishim.kernels.launch import Launch, padded
from infinishim.kernels.linear.common import (
    GATES_UNSPECIALIZED,
    UNSPECIALIZED,
    gate_arguments,
    inverse_norms,
    key_arguments,
    open_span,
    request_arguments,
    value_arguments,
)
from infinishim.kernels.linear.problem import DeltaProblem
from infinishim.kernels.profiles import profile_of

_ELEMENTS = 4096
"""Of the state, in one program."""
_THREADS = 64


def prepare(op: DeltaProblem, platform: Platform) -> Launch:
    block_k = padded(op.key_dim)
    block_v = min(padded(op.value_dim), max(1, _ELEMENTS // block_k))
    return Launch(
        _step, (op.requests.count * op.heads * -(-op.value_dim // block_v),), op.q.device,
        options={"num_warps": profile_of(platform).warps(_THREADS)}, **request_arguments(op.requests),
        **key_arguments(op), **gate_arguments(op), **value_arguments(op), BLOCK_K=block_k, BLOCK_V=block_v,
    )  # fmt: skip


@triton.jit(do_not_specialize=UNSPECIALIZED + GATES_UNSPECIALIZED)
def _step(
    offsets: tl.tensor, offsets_step: tl.tensor, reads: tl.tensor, reads_step: tl.tensor,
    writes: tl.tensor, writes_step: tl.tensor, count: tl.tensor, tokens: tl.tensor, slots: tl.tensor,
    q: tl.tensor, q_row: tl.tensor, q_token: tl.tensor, q_head: tl.tensor, q_dim: tl.tensor,
    k: tl.tensor, k_row: tl.tensor, k_token: tl.tensor, k_head: tl.tensor, k_dim: tl.tensor,
    g: tl.tensor, g_row: tl.tensor, g_token: tl.tensor, g_head: tl.tensor,
    beta: tl.tensor, beta_row: tl.tensor, beta_token: tl.tensor, beta_head: tl.tensor,
    v: tl.tensor, v_row: tl.tensor, v_token: tl.tensor, v_head: tl.tensor, v_dim: tl.tensor,
    out: tl.tensor, out_row: tl.tensor, out_token: tl.tensor, out_head: tl.tensor, out_dim: tl.tensor,
    state: tl.tensor, state_slot: tl.tensor, state_head: tl.tensor, state_value: tl.tensor, state_key: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, SCALE: tl.constexpr,
    NORMALISE: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    program = tl.program_id(0)
    row, _, _, read, write, served = open_span(
        program // (BLOCKS * HEADS), offsets, offsets_step, reads, reads_step, writes, writes_step, count, tokens, slots
    )
    head = (program // BLOCKS % HEADS).to(tl.int64)
    values = (program % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)).to(tl.int64)
    keys = tl.arange(0, BLOCK_K).to(tl.int64)[None, :]
    in_values = (values < V) | (V % BLOCK_V == 0)
    in_state = served & in_values[:, None] & (keys < K)

    query = tl.load(q + row * q_row + head // GROUP * q_head + keys * q_dim, mask=keys < K, other=0).to(tl.float32)
    key = tl.load(k + row * k_row + head // GROUP * k_head + keys * k_dim, mask=keys < K, other=0).to(tl.float32)
    value = tl.load(v + row * v_row + head * v_head + values * v_dim, mask=in_values, other=0).to(tl.float32)
    decay = tl.load(g + row * g_row + head * g_head).to(tl.float32)
    strength = tl.load(beta + row * beta_row + head * beta_head).to(tl.float32)
    state += head * state_head + values[:, None] * state_value + keys * state_key
    memory = tl.load(state + read * state_slot, mask=in_state, other=0).to(tl.float32)
    if NORMALISE:
        query *= inverse_norms(query)[:, None]
        key *= inverse_norms(key)[:, None]

    memory *= tl.exp(decay)
    memory += (strength * (value - tl.sum(memory * key, 1)))[:, None] * key
    if writes is not None:
        # Threads that hold the same element of a small state must all have read it before one replaces it.
        tl.debug_barrier()
        tl.store(state + write * state_slot, memory, mask=in_state)
    result = tl.where(served, tl.sum(memory * query, 1) * SCALE, 0.0)
    tl.store(out + row * out_row + head * out_head + values * out_dim, result, mask=in_values)
