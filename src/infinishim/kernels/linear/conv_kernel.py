"""The causal convolution as one Triton kernel: a program takes some channels of one tile of tokens.

Only a request's first tile reaches back into the state. It also writes the new one, so no other program can
see a slot that is half replaced.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from infinishim.core.platform import Platform
from infinishim.kernels.launch import Launch, last_stride, padded
from infinishim.kernels.linear.common import (
    UNSPECIALIZED,
    first_tile,
    open_span,
    request_arguments,
    span_of,
    strided,
    tile_count,
)
from infinishim.kernels.linear.problem import ConvProblem
from infinishim.kernels.profiles import profile_of


class Tiling(NamedTuple):
    tokens: int
    channels: int
    threads: int


_DECODE = Tiling(1, 256, 128)
_PREFILL = Tiling(16, 128, 64)


def prepare(op: ConvProblem, platform: Platform) -> Launch:
    requests = op.requests
    channels, width = op.weight.shape
    is_decode = requests.offsets is None and requests.tokens == 1
    tiling = _DECODE if is_decode else _PREFILL
    tile = 1 if is_decode else padded(width - 1, tiling.tokens)
    block = min(padded(channels), tiling.channels)
    return Launch(
        _convolve, (tile_count(requests, tile) * -(-channels // block),), op.x.device,
        options={"num_warps": profile_of(platform).warps(tiling.threads)}, **request_arguments(requests),
        **strided("x", op.x, "row token channel"), **strided("out", op.out, "row token channel"),
        **strided("state", requests.state, "slot channel column"), **strided("weight", op.weight, "channel tap"),
        bias=op.bias, bias_channel=last_stride(op.bias), CHANNELS=channels, KEPT=width - 1, TILE=tile, BLOCK=block,
    )  # fmt: skip


@triton.jit(do_not_specialize=UNSPECIALIZED)
def _convolve(
    offsets: tl.tensor, offsets_step: tl.tensor, reads: tl.tensor, reads_step: tl.tensor,
    writes: tl.tensor, writes_step: tl.tensor, count: tl.tensor, tokens: tl.tensor, slots: tl.tensor,
    x: tl.tensor, x_row: tl.tensor, x_token: tl.tensor, x_channel: tl.tensor,
    out: tl.tensor, out_row: tl.tensor, out_token: tl.tensor, out_channel: tl.tensor,
    state: tl.tensor, state_slot: tl.tensor, state_channel: tl.tensor, state_column: tl.tensor,
    weight: tl.tensor, weight_channel: tl.tensor, weight_tap: tl.tensor, bias: tl.tensor, bias_channel: tl.tensor,
    CHANNELS: tl.constexpr, KEPT: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    tile = tl.program_id(0) // BLOCKS
    span = span_of(tile, offsets, offsets_step, count, tokens, TILE)
    row, start, length, read, write, served = open_span(
        span, offsets, offsets_step, reads, reads_step, writes, writes_step, count, tokens, slots
    )
    first = (tile - first_tile(span, start, offsets, tokens, TILE)) * TILE
    if (first > 0) & (first >= length):
        return

    channels = (tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    inside = channels < CHANNELS
    positions = (first + tl.arange(0, TILE)).to(tl.int64)[:, None]
    owned = (positions < length) & inside[None, :]
    x += row * x_row + start.to(tl.int64) * x_token + channels * x_channel
    weight += channels * weight_channel
    total = tl.zeros((TILE, BLOCK), tl.float32)
    if bias is not None:
        total += tl.load(bias + channels * bias_channel, mask=inside, other=0).to(tl.float32)[None, :]
    for back in tl.static_range(KEPT + 1 if TILE > 1 else 1):
        inputs = tl.load(x[None, :] + (positions - back) * x_token, mask=owned & (positions >= back), other=0)
        taps = tl.load(weight + (KEPT - back) * weight_tap, mask=inside, other=0)
        total += inputs.to(tl.float32) * taps.to(tl.float32)[None, :]

    if served & (first == 0):
        old = state + read * state_slot + channels * state_channel
        for position in tl.static_range(KEPT if KEPT < TILE else TILE):  # Triton 3.1 has no constant `min`
            recalled = tl.zeros((BLOCK,), tl.float32)
            for column in tl.static_range(position, KEPT):
                earlier = tl.load(old + tl.cast(column, tl.int64) * state_column, mask=inside, other=0)
                tap = tl.load(weight + (column - position) * weight_tap, mask=inside, other=0)
                recalled += earlier.to(tl.float32) * tap.to(tl.float32)
            total += tl.where(positions == position, recalled[None, :], 0.0)
        if writes is not None:
            new = state + write * state_slot + channels * state_channel
            _shift_in(new, old, state_column, x, x_token, length.to(tl.int64), inside, KEPT)

    out += row * out_row + (start + positions) * out_token + channels[None, :] * out_channel
    tl.store(out, tl.where(served, total, 0.0), mask=owned)


@triton.jit
def _shift_in(
    new: tl.tensor, old: tl.tensor, step: tl.tensor, x: tl.tensor, x_token: tl.tensor, length: tl.tensor,
    inside: tl.tensor, KEPT: tl.constexpr,
) -> None:  # fmt: skip
    """Write the last columns of the old state followed by the tokens. `new` may be `old`."""
    for column in tl.static_range(KEPT):
        source = length + column
        kept = tl.load(old + source * step, mask=inside & (source < KEPT), other=0)
        fresh = tl.load(x + (source - KEPT) * x_token, mask=inside & (source >= KEPT), other=0)
        # Threads that hold the same channel must all have read this column before one replaces it.
        tl.debug_barrier()
        latest = tl.where(source < KEPT, kept, fresh.to(kept.dtype))
        tl.store(new + tl.cast(column, tl.int64) * step, latest, mask=inside)
