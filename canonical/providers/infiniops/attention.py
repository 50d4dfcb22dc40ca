"""Attention and the cache write, as calls of upstream's canonical functions."""

from typing import Any

import torch
from torch.nn import functional

from infinishim.canonical.providers.fa2 import varlen_bounds
from infinishim.canonical.providers.infiniops.call import Derived, OpsCall, unread
from infinishim.core.specs import TensorSpec
from infinishim.kernels.attention import Attention
from infinishim.kernels.cache_write import CacheWrite

_MAX_SPLITS = 128


class _NoInteger:
    """A tensor without `__index__`.

    Upstream tries its overload for an integer `cache_seqlens` first, and a tensor of one element passes for one.
    That would wait for the device, and have upstream keep one more operator for every length.
    """

    __slots__ = ("_tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._tensor, name)


def _lengths(op: Attention) -> TensorSpec | Derived | int | None:
    lens = op.kv_lens
    if lens is None:
        return None if op.kv_len == op.capacity and op.k_new is None else op.kv_len
    return lens if lens.numel > 1 else Derived(lens, lambda args: _NoInteger(args[lens.position]))


def _key_offsets(op: Attention) -> TensorSpec | Derived | None:
    lens = op.kv_lens
    if lens is None:
        return op.cu_k
    return Derived(
        lens.as_strided((op.batch + 1,), (1,)),
        lambda args: functional.pad(args[lens.position].cumsum(0, dtype=torch.int32), (1, 0)),
    )


def spell(op: Attention | CacheWrite) -> OpsCall:
    if isinstance(op, CacheWrite):
        scale = unread(op.k, (1,), "float32")
        return OpsCall(
            "reshape_and_cache_flash", (op.k, op.v, op.slots, scale, scale, "auto", op.k_cache, op.v_cache), op
        )
    mask = op.scale, op.causal, (op.window_left, -1 if op.causal else op.window_right), op.softcap
    outputs = op.lse is not None, op.out, op.lse
    arguments: tuple[Any, ...]
    if op.cu_q is None:
        arguments = (
            op.q, op.k, op.v, op.k_new, op.v_new, op.cos, op.sin, _lengths(op), op.batch_idx, op.leftpad, op.table,
            op.alibi, *mask, op.interleaved, min(op.num_splits, _MAX_SPLITS), *outputs,
        )  # fmt: skip
        return OpsCall("flash_attn_with_kvcache", arguments, op)
    arguments = (
        op.q, op.k, op.v, op.cu_q, _key_offsets(op), op.alibi, op.table, *varlen_bounds(op), 0.0, *mask, False,
        *outputs, op.lse and unread(op.q, (0,), op.q.dtype),
    )  # fmt: skip
    return OpsCall("flash_attn_varlen_func", arguments, op)
