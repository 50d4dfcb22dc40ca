"""Write a call's new keys and values into its cache, and turn keys and queries by their positions."""

import dataclasses
from collections.abc import Callable

import triton
import triton.language as tl

from infinishim.core.platform import Platform
from infinishim.core.specs import TensorSpec
from infinishim.core.views import Runner
from infinishim.kernels.attention.common import (
    UNSPECIALIZED,
    key_arguments,
    key_range,
    load_rows,
    read_index,
    store_rows,
)
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.coding import encoded
from infinishim.kernels.launch import Launch, in_order, last_stride, padded, stride_unit
from infinishim.kernels.profiles import profile_of
from infinishim.kernels.scratch import scratch_spec, with_scratch

_ELEMENTS = 1024
"""About how many elements of a token one program moves at a time."""
_UNUSED = ("cu_k", "cu_k_step", "leftpad", "leftpad_step", "PACKED")
_STRIDES = [f"{name}_{axis}" for name in ("k_new", "v_new") for axis in ("seq", "token", "head")]


def prepare(op: AttentionProblem, platform: Platform, attend: Callable[[AttentionProblem], Runner]) -> Runner:
    """Append, and then run what `attend` prepares. With rotary tables it gets turned queries in scratch."""
    if op.cos is None:
        return in_order(_launch(op, platform, None), attend(op))
    turned = scratch_spec(op.q.shape, op.q.dtype, op.q.device, op.tensors)
    return with_scratch(turned, _launch(op, platform, turned), attend(dataclasses.replace(op, q=turned)))


def _launch(op: AttentionProblem, platform: Platform, turned: TensorSpec | None) -> Launch:
    sources = {"q": op.q, "k_new": op.k_new, "v_new": op.v_new}
    unit = stride_unit(*filter(None, sources.values()))
    arguments = {name: value for name, value in key_arguments(op, platform).items() if name not in _UNUSED}
    for name, spec in sources.items():
        if spec is not None:
            seq, token, head = (stride // unit for stride in spec.strides[:3])
            arguments |= {name: spec, f"{name}_seq": seq, f"{name}_token": token, f"{name}_head": head}
            arguments[f"{name}_dim"] = last_stride(spec)
    for name, spec in (("cos", op.cos), ("sin", op.sin)):
        arguments |= {name: spec, f"{name}_row": spec and spec.strides[0], f"{name}_dim": last_stride(spec)}

    q_len = 0 if turned is None else op.q.shape[1]
    tokens = max(arguments["appended"], q_len, 1)
    width = padded(max(op.head_dim, op.value_dim))
    block_heads = min(padded(op.heads), max(1, _ELEMENTS // width))
    head_blocks = -(-(op.kv_heads if turned is None else op.heads) // block_heads)
    profile = profile_of(platform)
    return Launch(
        _append, (op.batch * tokens, head_blocks), op.q.device,
        options={"num_warps": profile.warps(min(128, profile.cache_write_threads))}, **arguments,
        turned=turned, q_len=q_len, tokens=tokens, angles=op.cos and op.cos.shape[0],
        q_moves=int(op.window_left >= 0 or op.window_right >= 0), NEW_UNIT=unit, HEADS=op.heads,
        HALF=op.cos.shape[1] if op.cos else 0, INTERLEAVED=op.interleaved, BLOCK_HEADS=block_heads, WIDTH=width,
    )  # fmt: skip


@triton.jit
def _load_turned(
    rows: tl.tensor, wanted: tl.tensor, step: tl.tensor, position: tl.tensor, cos: tl.tensor, cos_row: tl.tensor,
    cos_dim: tl.tensor, sin: tl.tensor, sin_row: tl.tensor, sin_dim: tl.tensor, angles: tl.tensor,
    HALF: tl.constexpr, INTERLEAVED: tl.constexpr, WIDTH: tl.constexpr, D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Heads with their first `2 * HALF` dims turned. A position past the tables takes their last row."""
    tile = load_rows(rows, wanted, step, 0, WIDTH, D)
    if HALF:
        dims = tl.arange(0, WIDTH).to(tl.int64)[None, :]
        turns = (dims < 2 * HALF) & (angles > 0)
        if INTERLEAVED:
            pair, leads, partner = dims // 2, dims % 2 == 0, dims ^ 1
        else:
            pair, leads, partner = dims % HALF, dims < HALF, (dims + HALF) % (2 * HALF)
        angle = tl.minimum(position, angles - 1)
        cosine = tl.load(cos + angle * cos_row + pair * cos_dim, mask=turns, other=0.0).to(tl.float32)
        sine = tl.load(sin + angle * sin_row + pair * sin_dim, mask=turns, other=0.0).to(tl.float32)
        other = tl.load(rows[:, None] + partner * step, mask=wanted[:, None] & turns, other=0.0).to(tl.float32)
        rotated = tile.to(tl.float32) * cosine + other * tl.where(leads, -sine, sine)
        tile = tl.where(turns, rotated.to(tile.dtype), tile)
    return tile


@triton.jit(do_not_specialize=(*UNSPECIALIZED, *_STRIDES, "cos_row", "sin_row", "tokens", "angles", "q_moves"))
def _append(
    q: tl.tensor, q_seq: tl.tensor, q_token: tl.tensor, q_head: tl.tensor, q_dim: tl.tensor,
    k_new: tl.tensor, k_new_seq: tl.tensor, k_new_token: tl.tensor, k_new_head: tl.tensor, k_new_dim: tl.tensor,
    v_new: tl.tensor, v_new_seq: tl.tensor, v_new_token: tl.tensor, v_new_head: tl.tensor, v_new_dim: tl.tensor,
    cos: tl.tensor, cos_row: tl.tensor, cos_dim: tl.tensor, sin: tl.tensor, sin_row: tl.tensor,
    sin_dim: tl.tensor, k: tl.tensor, k_page: tl.tensor, k_slot: tl.tensor, k_head: tl.tensor, k_dim: tl.tensor,
    v: tl.tensor, v_page: tl.tensor, v_slot: tl.tensor, v_head: tl.tensor, v_dim: tl.tensor, table: tl.tensor,
    table_seq: tl.tensor, table_step: tl.tensor, kv_lens: tl.tensor, kv_lens_step: tl.tensor,
    batch_idx: tl.tensor, batch_idx_step: tl.tensor, kv_len: tl.tensor, appended: tl.tensor,
    capacity: tl.tensor, pages: tl.tensor, turned: tl.tensor, q_len: tl.tensor, tokens: tl.tensor,
    angles: tl.tensor, q_moves: tl.tensor,
    k_scale: tl.tensor, k_scale_step: tl.tensor, v_scale: tl.tensor, v_scale_step: tl.tensor,
    NEW_UNIT: tl.constexpr, KV_UNIT: tl.constexpr, PAGE: tl.constexpr, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """One program per sequence, token and block of heads."""
    seq, token = (tl.program_id(0) // tokens).to(tl.int64), (tl.program_id(0) % tokens).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)).to(tl.int64)
    _, _, length = key_range(seq, kv_lens, kv_lens_step, None, None, None, None, kv_len, None, capacity, False)

    if turned is not None:
        asked = (heads < HEADS) & (token < q_len)
        queries = _load_turned(
            q + (seq * q_seq + token * q_token + heads * q_head) * NEW_UNIT, asked, q_dim,
            length + token * q_moves, cos, cos_row, cos_dim, sin, sin_row, sin_dim, angles,
            HALF, INTERLEAVED, WIDTH, D,
        )  # fmt: skip
        store_rows(turned + ((seq * q_len + token) * HEADS + heads) * D, asked, 1, queries, D)

    key = length + token
    if (token < appended) & (key < capacity):
        page, slot = seq, key
        if table is not None:
            page, slot = read_index(table + seq * table_seq, table_step, key // PAGE), key % PAGE
        elif batch_idx is not None:
            page = read_index(batch_idx, batch_idx_step, seq)
        wanted = (heads < KV_HEADS) & (page >= 0) & (page < pages)
        keys = _load_turned(
            k_new + (seq * k_new_seq + token * k_new_token + heads * k_new_head) * NEW_UNIT, wanted, k_new_dim,
            key, cos, cos_row, cos_dim, sin, sin_row, sin_dim, angles, HALF, INTERLEAVED, WIDTH, D,
        )  # fmt: skip
        new_values = v_new + (seq * v_new_seq + token * v_new_token + heads * v_new_head) * NEW_UNIT
        values = load_rows(new_values, wanted, v_new_dim, 0, WIDTH, DV)
        keys = encoded(keys, k_scale, k_scale_step, heads, wanted, k.dtype.element_ty)
        values = encoded(values, v_scale, v_scale_step, heads, wanted, v.dtype.element_ty)
        store_rows(k + (page * k_page + slot * k_slot + heads * k_head) * KV_UNIT, wanted, k_dim, keys, D)
        store_rows(v + (page * v_page + slot * v_slot + heads * v_head) * KV_UNIT, wanted, v_dim, values, DV)
