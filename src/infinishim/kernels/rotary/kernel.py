"""Rotary embedding as one Triton kernel: a program turns some heads of one token."""

from typing import Any

import triton
import triton.language as tl

from infinishim.core.platform import Platform
from infinishim.kernels.launch import Launch, last_stride, padded, stride_unit
from infinishim.kernels.profiles import profile_of
from infinishim.kernels.rotary.problem import RotaryProblem

_THREADS = 128
_PER_THREAD = 4
"""Pairs that one thread turns."""
_AXES = ("seq", "token", "head")
_UNSPECIALIZED = (
    *(f"{name}_{axis}" for name in ("x", "out", "key") for axis in _AXES),
    "positions", "positions_seq", "positions_token", "tokens", "angles",
)  # fmt: skip


def prepare(op: RotaryProblem, platform: Platform) -> Launch:
    batch, tokens, heads, _ = op.x.shape
    key_heads = op.key.shape[2] if op.key else 0
    width = padded(op.pairs)
    block_heads = min(padded(max(heads, key_heads)), max(1, _THREADS * _PER_THREAD // width))
    blocks = triton.cdiv(heads, block_heads) + triton.cdiv(key_heads, block_heads)
    unit = stride_unit(*filter(None, (op.x, op.out, op.key)))
    tensors: dict[str, Any] = {}
    for name, spec in (("x", op.x), ("out", op.out), ("key", op.key)):
        tensors |= {f"{name}_{axis}": spec.strides[at] // unit if spec else 0 for at, axis in enumerate(_AXES)}
        tensors |= {name: spec, f"{name}_dim": last_stride(spec)}
    return Launch(
        _rotate, (batch * tokens, blocks), op.x.device,
        options={"num_warps": profile_of(platform).warps(min(block_heads * width // _PER_THREAD, _THREADS))},
        **tensors, positions=op.positions, positions_seq=op.positions.strides[0],
        positions_token=op.positions.strides[1], cos=op.cos, cos_row=op.cos.strides[0],
        cos_dim=last_stride(op.cos), sin=op.sin, sin_row=op.sin.strides[0], sin_dim=last_stride(op.sin),
        tokens=tokens, angles=op.cos.shape[0], UNIT=unit, HEADS=heads, KEY_HEADS=key_heads, PAIRS=op.pairs,
        FIRST_SINE=op.sin.shape[1] - op.pairs, OFFSET=op.offset, INTERLEAVED=op.interleaved, INVERSE=op.inverse,
        DOUBLE=op.x.dtype == "float64", BLOCK_HEADS=block_heads, WIDTH=width,
    )  # fmt: skip


@triton.jit
def _turn(
    source: tl.tensor, source_dim: tl.tensor, target: tl.tensor, target_dim: tl.tensor, wanted: tl.tensor,
    cosine: tl.tensor, sine: tl.tensor, PAIRS: tl.constexpr, OFFSET: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Turn the heads that start at `source` into those at `target`. Both are columns, as is `wanted`."""
    if INTERLEAVED:
        dims = OFFSET + tl.arange(0, 2 * WIDTH).to(tl.int64)[None, :]
        mask = wanted & (dims < OFFSET + 2 * PAIRS)
        a, b = tl.split(tl.reshape(tl.load(source + dims * source_dim, mask=mask), (BLOCK_HEADS, WIDTH, 2)))
    else:
        dims = OFFSET + tl.arange(0, WIDTH).to(tl.int64)[None, :]
        mask = wanted & (dims < OFFSET + PAIRS)
        a = tl.load(source + dims * source_dim, mask=mask)
        b = tl.load(source + (dims + PAIRS) * source_dim, mask=mask)
    wide_a, wide_b = a.to(cosine.dtype), b.to(cosine.dtype)
    turned_a, turned_b = wide_a * cosine - wide_b * sine, wide_a * sine + wide_b * cosine
    # In place, no thread may write a value that another has yet to read.
    tl.debug_barrier()
    if INTERLEAVED:
        turned = tl.reshape(tl.join(turned_a, turned_b), (BLOCK_HEADS, 2 * WIDTH))
        tl.store(target + dims * target_dim, turned.to(a.dtype), mask=mask)
    else:
        tl.store(target + dims * target_dim, turned_a.to(a.dtype), mask=mask)
        tl.store(target + (dims + PAIRS) * target_dim, turned_b.to(a.dtype), mask=mask)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _rotate(
    x: tl.tensor, x_seq: tl.tensor, x_token: tl.tensor, x_head: tl.tensor, x_dim: tl.tensor,
    out: tl.tensor, out_seq: tl.tensor, out_token: tl.tensor, out_head: tl.tensor, out_dim: tl.tensor,
    key: tl.tensor, key_seq: tl.tensor, key_token: tl.tensor, key_head: tl.tensor, key_dim: tl.tensor,
    positions: tl.tensor, positions_seq: tl.tensor, positions_token: tl.tensor,
    cos: tl.tensor, cos_row: tl.tensor, cos_dim: tl.tensor, sin: tl.tensor, sin_row: tl.tensor,
    sin_dim: tl.tensor, tokens: tl.tensor, angles: tl.tensor,
    UNIT: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, PAIRS: tl.constexpr,
    FIRST_SINE: tl.constexpr, OFFSET: tl.constexpr, INTERLEAVED: tl.constexpr, INVERSE: tl.constexpr,
    DOUBLE: tl.constexpr, BLOCK_HEADS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Along the grid's second axis, the blocks of `key`'s heads follow those of `x`'s."""
    seq, token = (tl.program_id(0) // tokens).to(tl.int64), (tl.program_id(0) % tokens).to(tl.int64)
    position = tl.load(positions + seq * positions_seq + token * positions_token).to(tl.int64)
    row = tl.minimum(tl.maximum(position, 0), angles - 1)
    pairs = tl.arange(0, WIDTH).to(tl.int64)[None, :]
    cosine = tl.load(cos + row * cos_row + pairs * cos_dim, mask=pairs < PAIRS)
    sine = tl.load(sin + row * sin_row + (FIRST_SINE + pairs) * sin_dim, mask=pairs < PAIRS)
    if DOUBLE:
        cosine, sine = cosine.to(tl.float64), sine.to(tl.float64)
    else:
        cosine, sine = cosine.to(tl.float32), sine.to(tl.float32)
    if INVERSE:
        sine = -sine

    x_blocks = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)).to(tl.int64)[:, None]
    if tl.program_id(1) < x_blocks:
        _turn(
            x + (seq * x_seq + token * x_token + heads * x_head) * UNIT, x_dim,
            out + (seq * out_seq + token * out_token + heads * out_head) * UNIT, out_dim,
            heads < HEADS, cosine, sine, PAIRS, OFFSET, INTERLEAVED, BLOCK_HEADS, WIDTH,
        )  # fmt: skip
    elif KEY_HEADS > 0:
        key_heads = heads - x_blocks * BLOCK_HEADS
        keys = key + (seq * key_seq + token * key_token + key_heads * key_head) * UNIT
        _turn(
            keys, key_dim, keys, key_dim, key_heads < KEY_HEADS, cosine, sine,
            PAIRS, OFFSET, INTERLEAVED, BLOCK_HEADS, WIDTH,
        )  # fmt: skip
