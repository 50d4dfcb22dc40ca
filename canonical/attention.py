"""FlashAttention's two inference functions and their cache write, on whichever provider suits the call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from infinishim.canonical.contracts import attention
from infinishim.canonical.selection import choose_provider
from infinishim.core.errors import InvalidCallError
from infinishim.core.views import Arguments
from infinishim.dispatch.arguments import empty_output
from infinishim.dispatch.comparing.second_run import run_against_reference
from infinishim.dispatch.dispatcher import Dispatcher
from infinishim.dispatch.operator import Contract, Operator
from infinishim.dispatch.plan import Plan


def _dispatcher(contract: Contract) -> Dispatcher:
    operator = Operator(f"canonical.{contract.__name__}", contract, forward_only=True, extended=True)

    def execute(plan: Plan, args: Arguments, site: object, stream: object) -> None:
        if plan.policy.verify:
            run_against_reference(operator, plan, args)
        else:
            plan.run(args)

    return Dispatcher(operator, choose_provider, execute)


_KVCACHE = _dispatcher(attention.flash_attn_with_kvcache)
_VARLEN = _dispatcher(attention.flash_attn_varlen_func)
_WRITE = _dispatcher(attention.reshape_and_cache_flash)


def _is_one_integer(value: Any) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


def split_seqlens(cache_seqlens: Any) -> tuple[Any, Any]:
    """`cache_seqlens` as the contract's two parameters: a tensor, or else one length for all."""
    if cache_seqlens is None or isinstance(cache_seqlens, Tensor) or hasattr(cache_seqlens, "data_ptr"):
        return cache_seqlens, None
    if isinstance(cache_seqlens, int) or _is_one_integer(cache_seqlens):
        return None, cache_seqlens
    raise InvalidCallError(f"cache_seqlens is of type {type(cache_seqlens).__name__}; needs a tensor or an integer")


def _empty_lse(q: Any) -> Tensor | None:
    """(batch, heads, queries) or (heads, tokens). None for a q that the contract will reject."""
    if not isinstance(q, Tensor) or q.ndim < 3:
        return None
    return q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32)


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
    *,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Any:
    """Attend a batch of queries to a KV cache, after appending `k` and `v` to it if they are given.

    Args:
        q: (batch, queries, heads, head_dim). The queries are the last tokens of their sequence.
        k_cache, v_cache: (rows, positions, kv_heads, head_dim), or (blocks, block_size, kv_heads, head_dim)
            with `block_table`. Any block size. The values' head size may differ, and they may be a view of the keys.
        k, v: (batch, new_tokens, kv_heads, head_dim), written to the caches at `cache_seqlens`.
        rotary_cos, rotary_sin: (positions, rotary_dim / 2); they turn `k` and a copy of `q`.
        cache_seqlens: int32 (batch,), or one int: the tokens cached so far. None means the whole cache.
        cache_batch_idx: int32 (batch,): the row of a dense cache that each sequence uses.
        cache_leftpad: int32 (batch,): the first position that holds a key.
        block_table: int32 (batch, table_width).
        softmax_scale: `head_dim ** -0.5` if None.
        window_size: How many keys a query sees before and after its own; -1 is all.
        softcap: If positive, scores become `softcap * tanh(score / softcap)`.
        alibi_slopes: float32 (heads,) or (batch, heads).
        num_splits: A tuning hint.
        out: Receives the result: q's shape, with the values' head size.
        sinks: float32 (heads,): one more logit per head in the softmax, which has no value.
        k_scale, v_scale: float32, one element or (kv_heads,). A float8_e4m3fn or int8 cache stands for its
            contents times its scale; `k` and `v` are divided by it, and saturate, as they are appended.

    Returns:
        The result; with `return_softmax_lse`, also the float32 log-sum-exp, (batch, heads, queries).
        A query that sees no key gives zeros and +inf.
    """
    if out is None:
        out = empty_output(q, v_cache)
    lse = _empty_lse(q) if return_softmax_lse else None
    _KVCACHE.call((
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, *split_seqlens(cache_seqlens), cache_batch_idx,
        cache_leftpad, block_table, alibi_slopes, softmax_scale, causal, window_size, softcap,
        rotary_interleaved, num_splits, out, lse, sinks, k_scale, v_scale, True,
    ))  # fmt: skip
    return (out, lse) if return_softmax_lse else out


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
    *,
    seqused_k: Tensor | None = None,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Any:
    """Attend packed sequences of unequal length. Options are those of `flash_attn_with_kvcache`.

    Args:
        q: (tokens, heads, head_dim). Rows past the last offset are left unwritten in the result.
        k, v: (key_tokens, kv_heads, head_dim), or (blocks, block_size, kv_heads, head_dim) with `block_table`.
        cu_seqlens_q, cu_seqlens_k: int32 (batch + 1,) offsets, paged or not.
        max_seqlen_q, max_seqlen_k: Upper bounds on a sequence's queries and keys.
        dropout_p: Must be 0.
        deterministic: Has no effect: it concerns the backward pass.
        seqused_k: int32 (batch,): key counts that override those of `cu_seqlens_k`.

    Returns:
        The result; with `return_attn_probs`, also the float32 log-sum-exp, (heads, tokens), and an empty
        tensor where flash-attn returns its dropout mask.
    """
    if out is None:
        out = empty_output(q, v)
    lse = _empty_lse(q) if return_attn_probs else None
    _VARLEN.call((
        q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k, alibi_slopes, block_table, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, out, lse, sinks, k_scale, v_scale, True,
    ))  # fmt: skip
    return (out, lse, q.new_empty(0)) if return_attn_probs else out


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    kv_cache_dtype: str,
    key_cache: Tensor,
    value_cache: Tensor,
) -> None:
    """Write row t of `key` and `value` to slot `slot_mapping[t]` of a paged cache, unless that is negative.

    Args:
        key, value: (tokens, kv_heads, size). The two sizes may differ.
        slot_mapping: int64 (tokens,): `page * block_size + offset`.
        k_scale, v_scale: float32, one element or (kv_heads,). Unused with "auto".
        kv_cache_dtype: "auto" copies. "fp8" (float8_e4m3fn) and "int8" divide by the scale and saturate.
        key_cache, value_cache: (blocks, block_size, kv_heads, size).
    """
    _WRITE.call((key, value, slot_mapping, k_scale, v_scale, kv_cache_dtype, key_cache, value_cache, True))
