"""The dense cache write as one Triton kernel: a program copies some heads of one token."""

from typing import Any

import triton
import triton.language as tl

from infinishim.core.platform import Platform
from infinishim.kernels.kv_caching.problem import DenseWriteProblem
from infinishim.kernels.launch import Launch, last_stride, padded, stride_unit
from infinishim.kernels.profiles import profile_of

_PER_THREAD = 8
_NAMES = ("k", "v", "k_cache", "v_cache")
_AXES = ("seq", "head", "token")
_UNSPECIALIZED = (
    *(f"{name}_{axis}" for name in _NAMES for axis in _AXES), "starts", "starts_step", "tokens", "capacity"
)  # fmt: skip


def prepare(op: DenseWriteProblem, platform: Platform) -> Launch:
    profile = profile_of(platform)
    data = op.k, op.v, op.k_cache, op.v_cache
    batch, heads, tokens, _ = op.k.shape
    width = padded(max(op.k.shape[3], op.v.shape[3]))
    block_heads = min(padded(heads), max(1, profile.cache_write_threads * _PER_THREAD // width))
    warps = profile.warps(min(block_heads * width // _PER_THREAD, profile.cache_write_threads))
    unit = stride_unit(*data)
    tensors: dict[str, Any] = {}
    for name, spec in zip(_NAMES, data, strict=True):
        tensors |= {f"{name}_{axis}": spec.strides[at] // unit for at, axis in enumerate(_AXES)}
        tensors |= {name: spec, f"{name}_dim": last_stride(spec)}
    return Launch(
        _write_dense, (batch * tokens, triton.cdiv(heads, block_heads)), op.k.device,
        options={"num_warps": warps}, **tensors, starts=op.starts, starts_step=op.starts.strides[0],
        tokens=tokens, capacity=op.capacity, UNIT=unit, HEADS=heads, D=op.k.shape[3], DV=op.v.shape[3],
        BLOCK_HEADS=block_heads, WIDTH=width,
    )  # fmt: skip


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _write_dense(
    k: tl.tensor, k_seq: tl.tensor, k_head: tl.tensor, k_token: tl.tensor, k_dim: tl.tensor,
    v: tl.tensor, v_seq: tl.tensor, v_head: tl.tensor, v_token: tl.tensor, v_dim: tl.tensor,
    k_cache: tl.tensor, k_cache_seq: tl.tensor, k_cache_head: tl.tensor, k_cache_token: tl.tensor,
    k_cache_dim: tl.tensor,
    v_cache: tl.tensor, v_cache_seq: tl.tensor, v_cache_head: tl.tensor, v_cache_token: tl.tensor,
    v_cache_dim: tl.tensor,
    starts: tl.tensor, starts_step: tl.tensor, tokens: tl.tensor, capacity: tl.tensor,
    UNIT: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, BLOCK_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    seq, token = (tl.program_id(0) // tokens).to(tl.int64), (tl.program_id(0) % tokens).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)).to(tl.int64)[:, None]
    dims = tl.arange(0, WIDTH).to(tl.int64)[None, :]
    in_key, in_value = (heads < HEADS) & (dims < D), (heads < HEADS) & (dims < DV)

    start = tl.load(starts + seq * starts_step).to(tl.int64)
    keys = tl.load(k + (seq * k_seq + heads * k_head + token * k_token) * UNIT + dims * k_dim, mask=in_key)
    values = tl.load(v + (seq * v_seq + heads * v_head + token * v_token) * UNIT + dims * v_dim, mask=in_value)

    # Compared before the token is added, so that a start near 2**63 cannot wrap into range.
    fits = (start >= -token) & (start < capacity - token)
    place = start + token
    k_rows = k_cache + (seq * k_cache_seq + heads * k_cache_head + place * k_cache_token) * UNIT
    v_rows = v_cache + (seq * v_cache_seq + heads * v_cache_head + place * v_cache_token) * UNIT
    tl.store(k_rows + dims * k_cache_dim, keys, mask=in_key & fits)
    tl.store(v_rows + dims * v_cache_dim, values, mask=in_value & fits)
