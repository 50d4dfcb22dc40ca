"""The part of the chunked gated delta rule that needs no state: a program takes one head of one chunk.

It leaves two matrices and four vectors in the workspace. The norms of q and k go into those, so that the scan
multiplies by q and k as the caller gave them, with no further rounding.
"""

import triton
import triton.language as tl

from infinishim.kernels.linear.common import (
    GATES_UNSPECIALIZED,
    UNSPECIALIZED,
    first_tile,
    inverse_norms,
    open_span,
    span_of,
)

_LEAST_GATE = tl.constexpr(-30.0)
"""A gate this low already erases the state. A lower one would only drown the others in a running sum."""


def workspace_words(chunk: int, itemsize: int) -> int:
    """The float32 words that `workspace` lays out for one head of one chunk."""
    return 4 * chunk + 2 * chunk * chunk * itemsize // 4


@triton.jit
def workspace(work: tl.tensor, CHUNK: tl.constexpr, OPERAND: tl.constexpr) -> tuple:
    """Pointers to what the solve hands to the scan.

    Returns:
        recall, answer: By token, what scales `k Sᵀ` and `q Sᵀ`.
        imprint: By token, what scales its update of the state.
        decay: The decay over the whole chunk.
        mixing: The matrix from the tokens' errors to their updates.
        scores: The matrix from the updates to the outputs.
    """
    token = tl.arange(0, CHUNK)
    # Triton 3.1 needs a plain dtype here, which a constexpr is not.
    mixing = (
        (work + 4 * CHUNK).to(tl.pointer_type(tl.zeros([1], OPERAND).dtype)) + token[:, None] * CHUNK + token[None, :]
    )
    return (
        work + token,
        work + CHUNK + token,
        work + 2 * CHUNK + token,
        work + 3 * CHUNK,
        mixing,
        mixing + CHUNK * CHUNK,
    )


@triton.jit
def _invert(lower: tl.tensor, CHUNK: tl.constexpr, LEVELS: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of `I + lower`, by doubling the inverted blocks along the diagonal.

    This is block substitution, so it stays accurate where keys repeat; a power series would not.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0)).to(lower.dtype)
    for level in range(1, LEVELS):
        coupling = tl.where((i ^ j) >> level == 1, -lower, 0.0).to(lower.dtype)
        half = tl.dot(inverse, coupling, input_precision=PRECISION).to(lower.dtype)
        inverse += tl.dot(half, inverse, input_precision=PRECISION).to(lower.dtype)
    return inverse


@triton.jit(do_not_specialize=UNSPECIALIZED + GATES_UNSPECIALIZED)
def solve_chunks(
    offsets: tl.tensor, offsets_step: tl.tensor, reads: tl.tensor, reads_step: tl.tensor,
    writes: tl.tensor, writes_step: tl.tensor, count: tl.tensor, tokens: tl.tensor, slots: tl.tensor,
    q: tl.tensor, q_row: tl.tensor, q_token: tl.tensor, q_head: tl.tensor, q_dim: tl.tensor,
    k: tl.tensor, k_row: tl.tensor, k_token: tl.tensor, k_head: tl.tensor, k_dim: tl.tensor,
    g: tl.tensor, g_row: tl.tensor, g_token: tl.tensor, g_head: tl.tensor,
    beta: tl.tensor, beta_row: tl.tensor, beta_token: tl.tensor, beta_head: tl.tensor, work: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, SCALE: tl.constexpr, NORMALISE: tl.constexpr,
    CHUNK: tl.constexpr, LEVELS: tl.constexpr, WORDS: tl.constexpr, BLOCK_K: tl.constexpr,
    OPERAND: tl.constexpr, INVERSE: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    tile, head = tl.program_id(0) // HEADS, (tl.program_id(0) % HEADS).to(tl.int64)
    span = span_of(tile, offsets, offsets_step, count, tokens, CHUNK)
    row, start, length, _, _, served = open_span(
        span, offsets, offsets_step, reads, reads_step, writes, writes_step, count, tokens, slots
    )
    first = (tile - first_tile(span, start, offsets, tokens, CHUNK)) * CHUNK
    if (served == 0) | (first >= length):
        return

    order = tl.arange(0, CHUNK)
    token, owned = (start + first + order).to(tl.int64), first + order < length
    dims = tl.arange(0, BLOCK_K).to(tl.int64)[None, :]
    inside = owned[:, None] & (dims < K)
    q += row * q_row + head // GROUP * q_head + token[:, None] * q_token + dims * q_dim
    k += row * k_row + head // GROUP * k_head + token[:, None] * k_token + dims * k_dim
    queries, keys = tl.load(q, mask=inside, other=0).to(OPERAND), tl.load(k, mask=inside, other=0).to(OPERAND)
    gates = tl.load(g + row * g_row + token * g_token + head * g_head, mask=owned, other=0).to(tl.float32)
    betas = tl.load(beta + row * beta_row + token * beta_token + head * beta_head, mask=owned, other=0).to(tl.float32)
    q_scale, k_scale = tl.full((CHUNK,), SCALE, tl.float32), tl.full((CHUNK,), 1, tl.float32)
    if NORMALISE:
        q_scale, k_scale = SCALE * inverse_norms(queries), inverse_norms(keys)

    recall, answer, imprint, decay, mixing, scores = workspace(
        work + tl.program_id(0).to(tl.int64) * WORDS, CHUNK, OPERAND
    )
    elapsed = tl.cumsum(tl.where(gates < _LEAST_GATE, _LEAST_GATE, gates), 0)
    whole = tl.sum(tl.where(order == CHUNK - 1, elapsed, 0.0), 0)
    tl.store(recall, tl.exp(elapsed) * k_scale)
    tl.store(answer, tl.exp(elapsed) * q_scale)
    tl.store(imprint, tl.exp(whole - elapsed) * k_scale)
    tl.store(decay, tl.exp(whole))

    i, j = order[:, None], order[None, :]
    between = tl.exp(tl.where(i >= j, elapsed[:, None] - elapsed[None, :], -float("inf"))) * k_scale[None, :]
    tl.store(scores, tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * between * q_scale[:, None])
    lower = tl.dot(keys, tl.trans(keys), input_precision=PRECISION) * between * (betas * k_scale)[:, None]
    inverse = _invert(tl.where(i > j, lower, 0.0).to(INVERSE), CHUNK, LEVELS, PRECISION)
    tl.store(mixing, inverse.to(tl.float32) * betas[None, :])
