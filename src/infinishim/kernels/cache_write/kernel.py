"""The cache write as one Triton kernel: a program copies some heads of one token."""

from typing import Any

import triton
import triton.language as tl

from infinishim.core.platform import Platform
from infinishim.kernels.cache_write.problem import CacheWriteProblem
from infinishim.kernels.coding import as_loaded, encoded, scale_arguments
from infinishim.kernels.early_launch import await_earlier_kernels, early_launch_options, release_later_kernels
from infinishim.kernels.launch import Launch, last_stride, padded, stride_unit
from infinishim.kernels.profiles import profile_of

_PER_THREAD = 8
"""Elements of K that one thread copies: 16 bytes at half precision."""
_UNSPECIALIZED = (
    "k_token", "k_head", "v_token", "v_head", "slots", "pool_slots",
    "k_cache_page", "k_cache_slot", "k_cache_head", "v_cache_page", "v_cache_slot", "v_cache_head",
    "k_scale", "k_scale_step", "v_scale", "v_scale_step",
)  # fmt: skip


def prepare(op: CacheWriteProblem, platform: Platform) -> Launch:
    profile = profile_of(platform)
    tokens, heads = op.slots.shape[0], op.k.shape[1]
    width = padded(max(op.k.shape[2], op.v.shape[2]))
    block_heads = min(padded(heads), max(1, profile.cache_write_threads * _PER_THREAD // width))
    threads = min(block_heads * width // _PER_THREAD, profile.cache_write_threads)
    unit = stride_unit(*op.data)
    early = early_launch_options(platform)
    tensors: dict[str, Any] = {}
    for name, spec in zip(("k", "v", "k_cache", "v_cache"), op.data, strict=True):
        axes = ("token", "head") if spec.ndim == 3 else ("page", "slot", "head")
        tensors |= {f"{name}_{axis}": stride // unit for axis, stride in zip(axes, spec.strides, strict=False)}
        tensors |= {name: as_loaded(spec, platform), f"{name}_dim": last_stride(spec)}
    return Launch(
        _write_cache, (tokens, -(-heads // block_heads)), op.k.device,
        options={"num_warps": profile.warps(threads), **early}, **tensors,
        **scale_arguments(op.k_scale, op.v_scale),
        slots=op.slots, slots_step=last_stride(op.slots), pool_slots=op.k_cache.shape[0] * op.page_size,
        UNIT=unit, PAGE=max(op.page_size, 1), HEADS=heads, D=op.k.shape[2], DV=op.v.shape[2],
        BLOCK_HEADS=block_heads, WIDTH=width, EARLY=bool(early),
    )  # fmt: skip


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _write_cache(
    k: tl.tensor, k_token: tl.tensor, k_head: tl.tensor, k_dim: tl.tensor,
    v: tl.tensor, v_token: tl.tensor, v_head: tl.tensor, v_dim: tl.tensor,
    k_cache: tl.tensor, k_cache_page: tl.tensor, k_cache_slot: tl.tensor, k_cache_head: tl.tensor,
    k_cache_dim: tl.tensor,
    v_cache: tl.tensor, v_cache_page: tl.tensor, v_cache_slot: tl.tensor, v_cache_head: tl.tensor,
    v_cache_dim: tl.tensor,
    slots: tl.tensor, slots_step: tl.tensor, pool_slots: tl.tensor,
    k_scale: tl.tensor, k_scale_step: tl.tensor, v_scale: tl.tensor, v_scale_step: tl.tensor,
    UNIT: tl.constexpr, PAGE: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, DV: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, WIDTH: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    await_earlier_kernels(EARLY)
    release_later_kernels(EARLY)
    token = tl.program_id(0).to(tl.int64)
    own = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)).to(tl.int64)
    heads = own[:, None]
    dims = tl.arange(0, WIDTH).to(tl.int64)[None, :]
    in_key, in_value = (heads < HEADS) & (dims < D), (heads < HEADS) & (dims < DV)

    # The three loads do not depend on each other, so they share one trip to memory.
    target = tl.load(slots + token * slots_step).to(tl.int64)
    keys = tl.load(k + (token * k_token + heads * k_head) * UNIT + dims * k_dim, mask=in_key)
    values = tl.load(v + (token * v_token + heads * v_head) * UNIT + dims * v_dim, mask=in_value)
    keys = encoded(keys, k_scale, k_scale_step, own, own < HEADS, k_cache.dtype.element_ty)
    values = encoded(values, v_scale, v_scale_step, own, own < HEADS, v_cache.dtype.element_ty)

    in_pool = (target >= 0) & (target < pool_slots)
    page, slot = target // PAGE, target % PAGE
    k_rows = k_cache + (page * k_cache_page + slot * k_cache_slot + heads * k_cache_head) * UNIT
    v_rows = v_cache + (page * v_cache_page + slot * v_cache_slot + heads * v_cache_head) * UNIT
    tl.store(k_rows + dims * k_cache_dim, keys, mask=in_key & in_pool)
    tl.store(v_rows + dims * v_cache_dim, values, mask=in_value & in_pool)
