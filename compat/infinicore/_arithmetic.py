"""Validate the operands of InfiniCore's arithmetic and dense layers, given as torch tensors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from infinishim.core.errors import InvalidCallError
from infinishim.core.expect import expect
from infinishim.kernels import layers


class Work(NamedTuple):
    """`run(out, *operands)`, where `out` has this shape, and the dtype and device of `like`."""

    run: Callable[..., None]
    shape: Sequence[int]
    like: Tensor


def expect_like(name: str, tensor: Tensor, like: Tensor) -> None:
    if (tensor.dtype, tensor.device) != (like.dtype, like.device):
        raise InvalidCallError(f"{name} is {tensor.dtype} on {tensor.device}; needs {like.dtype} on {like.device}")


def expect_shape(holds: object, name: str, tensor: Tensor, needed: object) -> None:
    if not holds:
        raise InvalidCallError(f"{name} has shape {list(tensor.shape)}; needs {needed}")


def _expect_floats(input: Tensor) -> None:
    expect(input.is_floating_point(), "input", input.dtype, "a floating-point dtype")


def _spreads_over(small: Sequence[int], shape: Sequence[int]) -> bool:
    pairs = zip(reversed(small), reversed(shape), strict=False)
    return len(small) <= len(shape) and all(size in (1, whole) for size, whole in pairs)


def _elementwise(run: Callable[..., None], input: Tensor, other: Tensor) -> Work:
    expect_like("other", other, input)
    expect_shape(_spreads_over(other.shape, input.shape), "other", other, f"input's {list(input.shape)}")
    return Work(run, input.shape, input)


def add(input: Tensor, other: Tensor) -> Work:
    return _elementwise(layers.add, input, other)


def mul(input: Tensor, other: Tensor) -> Work:
    return _elementwise(layers.mul, input, other)


def scale(input: Tensor, factor: float) -> Work:
    _expect_floats(input)
    return Work(layers.mul, input.shape, input)


def matmul(input: Tensor, other: Tensor, alpha: float) -> Work:
    _expect_floats(input)
    expect_like("other", other, input)
    expect_shape(input.ndim >= 2, "input", input, "two axes or more")
    *batch, rows, inner = input.shape
    fits = other.ndim >= 2 and other.shape[-2] == inner and _spreads_over(other.shape[:-2], batch)
    expect_shape(fits, "other", other, f"[{', '.join(map(str, (*batch, inner)))}, columns]")
    return Work(layers.matmul, (*batch, rows, other.shape[-1]), input)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None, alpha: float) -> Work:
    _expect_floats(input)
    expect_like("weight", weight, input)
    expect_shape(weight.ndim == 2, "weight", weight, "[outputs, inputs]")
    expect_shape(input.shape[-1:] == weight.shape[1:], "input", input, f"a last axis of {weight.shape[1]}")
    if bias is not None:
        expect_like("bias", bias, input)
        expect_shape(bias.shape == weight.shape[:1], "bias", bias, [len(weight)])
    return Work(layers.linear, (*input.shape[:-1], len(weight)), input)


def embedding(input: Tensor, weight: Tensor) -> Work:
    expect(input.dtype in (torch.int32, torch.int64), "input", input.dtype, "int32 or int64")
    expect_shape(weight.ndim == 2, "weight", weight, "[tokens, size]")
    return Work(layers.embedding, (*input.shape, weight.shape[1]), weight)


def rms_norm(input: Tensor, weight: Tensor, eps: float) -> Work:
    _expect_floats(input)
    expect(weight.device == input.device, "weight", f"on {weight.device}", f"to be on {input.device}")
    fits = weight.ndim and input.shape[-weight.ndim :] == weight.shape
    expect_shape(fits, "input", input, f"to end in {list(weight.shape)}")
    return Work(layers.rms_norm, input.shape, input)


def silu(input: Tensor) -> Work:
    _expect_floats(input)
    return Work(layers.silu, input.shape, input)
