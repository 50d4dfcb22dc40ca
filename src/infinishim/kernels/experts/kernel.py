"""The choice of experts as one Triton kernel: a program takes one token, and picks its experts one by one."""

from typing import Any

import triton
import triton.language as tl

from infinishim.core.platform import Platform
from infinishim.core.specs import TensorSpec
from infinishim.kernels.early_launch import await_earlier_kernels, early_launch_options, release_later_kernels
from infinishim.kernels.floats import exp, has_libdevice, to_key
from infinishim.kernels.launch import Launch, last_stride, padded
from infinishim.kernels.profiles import profile_of

_PER_THREAD = 16
"""The most experts that one thread holds. Up to 512, a program is one warp and needs no barrier."""
_TAKEN = tl.constexpr(-(2**31))


def prepare(
    logits: TensorSpec,
    bias: TensorSpec | None,
    is_padding: TensorSpec | None,
    renormalize: bool,
    indices: TensorSpec,
    sources: TensorSpec | None,
    weights: TensorSpec,
    platform: Platform,
) -> Launch:
    tokens, experts = logits.shape
    width = padded(experts, 32)
    early = early_launch_options(platform)
    tensors: dict[str, Any] = {}
    for name, spec in {"logits": logits, "weights": weights, "indices": indices, "sources": sources}.items():
        tensors |= {name: spec, f"{name}_row": spec and spec.strides[0], f"{name}_step": last_stride(spec)}
    return Launch(
        _top_experts, (tokens,), logits.device,
        options={"num_warps": profile_of(platform).warps(width // _PER_THREAD), **early}, **tensors,
        bias=bias, bias_step=last_stride(bias), is_padding=is_padding, is_padding_step=last_stride(is_padding),
        experts=experts, topk=weights.shape[1],
        WIDTH=width, RENORMALIZE=bool(renormalize), LIBDEVICE=has_libdevice(platform), EARLY=bool(early),
    )  # fmt: skip


@triton.jit(do_not_specialize=("logits_row", "weights_row", "indices_row", "sources_row", "experts", "topk"))
def _top_experts(
    logits: tl.tensor, logits_row: tl.tensor, logits_step: tl.tensor,
    weights: tl.tensor, weights_row: tl.tensor, weights_step: tl.tensor,
    indices: tl.tensor, indices_row: tl.tensor, indices_step: tl.tensor,
    sources: tl.tensor, sources_row: tl.tensor, sources_step: tl.tensor,
    bias: tl.tensor, bias_step: tl.tensor, is_padding: tl.tensor, is_padding_step: tl.tensor,
    experts: tl.tensor, topk: tl.tensor,
    WIDTH: tl.constexpr, RENORMALIZE: tl.constexpr, LIBDEVICE: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    await_earlier_kernels(EARLY)
    release_later_kernels(EARLY)
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, WIDTH)
    exists = expert < experts
    row = logits + token * logits_row + expert.to(tl.int64) * logits_step
    x = tl.load(row, mask=exists, other=float("-inf")).to(tl.float32)
    mass = exp(x - tl.max(x, 0), LIBDEVICE)
    probability = mass / tl.sum(mass, 0)
    probability = tl.where(probability == probability, probability, 0.0)
    score = probability
    if bias is not None:
        score += tl.load(bias + expert.to(tl.int64) * bias_step, mask=exists)
        score = tl.where(score == score, score, float("-inf"))

    key = tl.where(exists, to_key(score), _TAKEN)
    rank = tl.full((WIDTH,), -1, tl.int32)
    for turn in range(topk):
        best = expert == tl.min(tl.where(key == tl.max(key, 0), expert, WIDTH), 0)
        rank = tl.where(best, turn, rank)
        key = tl.where(best, _TAKEN, key)

    chosen = rank >= 0
    if RENORMALIZE:
        total = tl.sum(tl.where(chosen, probability, 0.0), 0)
        probability /= tl.where(total == 0, 1.0, total)
    if is_padding is not None:
        expert = tl.where(tl.load(is_padding + token * is_padding_step) != 0, -1, expert)
    column = rank.to(tl.int64)
    tl.store(weights + token * weights_row + column * weights_step, probability, mask=chosen)
    tl.store(indices + token * indices_row + column * indices_step, expert.to(indices.dtype.element_ty), mask=chosen)
    if sources is not None:
        source = (column * tl.num_programs(0) + token).to(tl.int32)
        tl.store(sources + token * sources_row + column * sources_step, source, mask=chosen)
