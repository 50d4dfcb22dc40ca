"""flash-attn 2.8's seven functions, on `infinishim.canonical`, where their options are described.

Like flash-attn's, and unlike the canonical ones, they copy an input whose last stride is not 1, and accept one
that requires gradients.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from infinishim import canonical
from infinishim.compat.forward_only import tracked, without_backward
from infinishim.core.errors import InvalidCallError
from infinishim.core.expect import expect


def _dense(tensor: Any) -> Any:
    return tensor.contiguous() if isinstance(tensor, Tensor) and tensor.ndim and tensor.stride(-1) != 1 else tensor


def _shape(value: Any) -> Any:
    return tuple(value.shape) if isinstance(value, Tensor) else f"of type {type(value).__name__}"


def _unpack(packed: Tensor, name: str, leading: str, parts: int) -> tuple[Tensor, ...]:
    if not isinstance(packed, Tensor) or packed.ndim != leading.count(",") + 4 or packed.shape[-3] != parts:
        raise InvalidCallError(f"{name} is {_shape(packed)}; needs ({leading}, {parts}, heads, head_dim)")
    return packed.unbind(-3)


def _forward_only(function: Any, sources: list[Tensor], args: tuple[Any, ...]) -> Any:
    if not sources:
        return function(*args)
    with torch.no_grad():
        result = function(*args)
    if isinstance(result, tuple):
        return without_backward(result[0], sources), *result[1:]
    return without_backward(result, sources)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Attend q, (batch, queries, heads, head_dim), to a dense or paged cache, after appending k and v to it."""
    return _forward_only(canonical.flash_attn_with_kvcache, tracked(q, k_cache, v_cache, k, v, alibi_slopes), (
        _dense(q), k_cache, v_cache, _dense(k), _dense(v), rotary_cos, rotary_sin, _dense(cache_seqlens),
        _dense(cache_batch_idx), cache_leftpad, _dense(block_table), softmax_scale, causal, window_size, softcap,
        rotary_interleaved, alibi_slopes, num_splits, return_softmax_lse,
    ))  # fmt: skip


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attend q, (batch, queries, heads, head_dim), to k and v, (batch, keys, kv_heads, head_dim).

    Returns:
        The result; with `return_attn_probs`, also the log-sum-exp, (batch, heads, queries), and an empty tensor.
    """
    expect(dropout_p == 0, "dropout_p", dropout_p, "0, as this operator is for inference")
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, Tensor) or tensor.ndim != 4:
            raise InvalidCallError(f"{name} is {_shape(tensor)}; needs (batch, tokens, heads, head_dim)")
        if tensor.shape[0] != q.shape[0]:
            raise InvalidCallError(f"{name} has a batch of {tensor.shape[0]}; needs q's {q.shape[0]}")
    try:
        result = _forward_only(canonical.flash_attn_with_kvcache, tracked(q, k, v, alibi_slopes), (
            _dense(q), _dense(k), _dense(v), None, None, None, None, None, None, None, None, softmax_scale, causal,
            window_size, softcap, True, alibi_slopes, 0, return_attn_probs,
        ))  # fmt: skip
    except InvalidCallError as error:
        in_our_names = str(error).replace("flash_attn_with_kvcache", "flash_attn_func").replace("_cache", "")
        raise InvalidCallError(in_our_names) from None
    return (*result, q.new_empty(0)) if return_attn_probs else result


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on views of kv, (batch, keys, 2, kv_heads, head_dim)."""
    k, v = _unpack(kv, "kv", "batch, keys", 2)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on views of qkv, (batch, tokens, 3, heads, head_dim)."""
    q, k, v = _unpack(qkv, "qkv", "batch, tokens", 3)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attend packed sequences: q is (tokens, heads, head_dim), and k and v are packed too, or paged."""
    return _forward_only(canonical.flash_attn_varlen_func, tracked(q, k, v, alibi_slopes), (
        _dense(q), _dense(k), _dense(v), cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
        softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs, block_table,
    ))  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on views of kv, (key_tokens, 2, kv_heads, head_dim)."""
    k, v = _unpack(kv, "kv", "key_tokens", 2)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal,
        window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on views of qkv, (tokens, 3, heads, head_dim)."""
    q, k, v = _unpack(qkv, "qkv", "tokens", 3)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p, softmax_scale, causal,
        window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip
