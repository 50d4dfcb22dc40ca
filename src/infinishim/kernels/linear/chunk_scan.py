"""The part of the chunked gated delta rule that carries the state: a program keeps some rows of one head's state
in registers from a request's first chunk to its last.

The value axis is the last of every product. Tensor cores take it narrow there, so even a single request can be
split over enough programs to fill the device.
"""

import triton
import triton.language as tl

from infinishim.kernels.linear.chunk_solve import workspace
from infinishim.kernels.linear.common import UNSPECIALIZED, first_tile, open_span


@triton.jit(do_not_specialize=UNSPECIALIZED)
def scan_chunks(
    offsets: tl.tensor, offsets_step: tl.tensor, reads: tl.tensor, reads_step: tl.tensor,
    writes: tl.tensor, writes_step: tl.tensor, count: tl.tensor, tokens: tl.tensor, slots: tl.tensor,
    q: tl.tensor, q_row: tl.tensor, q_token: tl.tensor, q_head: tl.tensor, q_dim: tl.tensor,
    k: tl.tensor, k_row: tl.tensor, k_token: tl.tensor, k_head: tl.tensor, k_dim: tl.tensor,
    v: tl.tensor, v_row: tl.tensor, v_token: tl.tensor, v_head: tl.tensor, v_dim: tl.tensor,
    out: tl.tensor, out_row: tl.tensor, out_token: tl.tensor, out_head: tl.tensor, out_dim: tl.tensor,
    state: tl.tensor, state_slot: tl.tensor, state_head: tl.tensor, state_value: tl.tensor, state_key: tl.tensor,
    work: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    CHUNK: tl.constexpr, WORDS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, STAGES: tl.constexpr,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    program = tl.program_id(0)
    span, head = program // (BLOCKS * HEADS), (program // BLOCKS % HEADS).to(tl.int64)
    row, start, length, read, write, served = open_span(
        span, offsets, offsets_step, reads, reads_step, writes, writes_step, count, tokens, slots
    )
    values = (program % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)).to(tl.int64)[None, :]
    dims = tl.arange(0, BLOCK_K).to(tl.int64)
    in_values = (values < V) | (V % BLOCK_V == 0)
    order = tl.arange(0, CHUNK)[:, None]
    out += row * out_row + head * out_head + values * out_dim
    if served == 0:
        for first in range(0, length, CHUNK):
            blank = first + order
            tl.store(out + (start + blank).to(tl.int64) * out_token, 0.0, mask=in_values & (blank < length))
        return

    q += row * q_row + head // GROUP * q_head + dims[None, :] * q_dim
    k += row * k_row + head // GROUP * k_head + dims[None, :] * k_dim
    v += row * v_row + head * v_head + values * v_dim
    work += (first_tile(span, start, offsets, tokens, CHUNK).to(tl.int64) * HEADS + head) * WORDS
    state += head * state_head + values * state_value + dims[:, None] * state_key
    in_state = in_values & (dims[:, None] < K)
    memory = tl.load(state + read * state_slot, mask=in_state, other=0).to(tl.float32)
    for chunk in tl.range(0, tl.cdiv(length, CHUNK), num_stages=STAGES):
        token, owned = (start + chunk * CHUNK + order).to(tl.int64), chunk * CHUNK + order < length
        in_keys = owned & (dims[None, :] < K)
        keys = tl.load(k + token * k_token, mask=in_keys, other=0).to(OPERAND)
        queries = tl.load(q + token * q_token, mask=in_keys, other=0).to(OPERAND)
        targets = tl.load(v + token * v_token, mask=owned & in_values, other=0).to(tl.float32)
        recall, answer, imprint, decay, mixing, scores = workspace(
            work + tl.cast(chunk, tl.int64) * (HEADS * WORDS), CHUNK, OPERAND
        )

        before = memory.to(OPERAND)
        errors = targets - tl.dot(keys, before, input_precision=PRECISION) * tl.load(recall)[:, None]
        result = tl.dot(queries, before, input_precision=PRECISION) * tl.load(answer)[:, None]
        updates = tl.dot(tl.load(mixing), errors.to(OPERAND), input_precision=PRECISION)
        result = tl.dot(tl.load(scores), updates.to(OPERAND), result, input_precision=PRECISION)
        if OPERAND == tl.float16:  # noqa: SIM300
            # Dividing an update by the norm of a short key could overflow.
            keys = (keys * tl.load(imprint)[:, None]).to(OPERAND)
        else:
            updates *= tl.load(imprint)[:, None]
        memory = tl.dot(tl.trans(keys), updates.to(OPERAND), memory * tl.load(decay), input_precision=PRECISION)
        tl.store(out + token * out_token, result, mask=owned & in_values)
    if writes is not None:
        tl.debug_barrier()
        tl.store(state + write * state_slot, memory, mask=in_state)
