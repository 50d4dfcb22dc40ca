"""Canonical attention and its cache write, in InfiniOps' argument order rather than flash-attn's."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from infinishim.canonical.attention import split_seqlens
from infinishim.canonical.providers.registry import UPSTREAM
from infinishim.core.errors import InvalidCallError, NoProviderError
from infinishim.core.policy import current
from infinishim.dispatch.arguments import REQUIRED
from infinishim.routing.operators.attention import (
    FLASH_ATTN_VARLEN_FUNC,
    FLASH_ATTN_WITH_KVCACHE,
    RESHAPE_AND_CACHE_FLASH,
)


def _unpaired(flag: str, wanted: bool, output: str) -> InvalidCallError:
    seen, needed = ("None", "a tensor") if wanted else ("given", "None")
    return InvalidCallError(f"{output} is {seen}; needs {needed} when {flag} is {wanted}")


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
    alibi_slopes: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    out: Tensor = REQUIRED,
    softmax_lse: Tensor | None = None,
    *,
    stream: int | None = None,
    implementation_index: int | None = None,
) -> None:
    """As `infinishim.canonical.flash_attn_with_kvcache`. The short form is `(q, k_cache, v_cache, out)`."""
    if out is REQUIRED and k is not None and v is None and cache_seqlens is None:
        out, k = k, None
    if bool(return_softmax_lse) == (softmax_lse is None):
        raise _unpaired("return_softmax_lse", return_softmax_lse, "softmax_lse")
    args = (
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, *split_seqlens(cache_seqlens), cache_batch_idx,
        cache_leftpad, block_table, alibi_slopes, softmax_scale, causal, window_size, softcap,
        rotary_interleaved, num_splits, out, softmax_lse,
    )  # fmt: skip
    FLASH_ATTN_WITH_KVCACHE.call(args, stream, implementation_index)


def _short_form(*slots: Any) -> list[Any]:
    """`max_seqlen_q`, `max_seqlen_k` and `out`, wherever position or keyword has put them in the long form."""
    given = [value for value in slots if value is not None and value is not REQUIRED]
    if len(given) != 3:
        raise InvalidCallError(
            f"alibi_slopes is {slots[0]}; needs a tensor or None, unless the call is the short form, "
            "which ends in max_seqlen_q, max_seqlen_k, out"
        )
    return given


def _hold_to_upstream(deterministic: bool) -> None:
    """Upstream aborts on two arguments that mean nothing here, so no rule sees them."""
    if not is_compiling() and current().target == UPSTREAM:
        seen = "deterministic is True; needs False" if deterministic else "s_dmask is None; needs an empty tensor"
        raise NoProviderError(f"flash_attn_varlen_func: {seen} under the target {UPSTREAM}")


def _expect_empty(s_dmask: Any) -> None:
    if not hasattr(s_dmask, "shape"):
        raise InvalidCallError(f"s_dmask is of type {type(s_dmask).__name__}; needs an empty tensor")
    if 0 not in s_dmask.shape:
        raise InvalidCallError(f"s_dmask has shape {tuple(s_dmask.shape)}; needs (0,), as there is no dropout")


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    alibi_slopes: Tensor | int | None = None,
    block_table: Tensor | int | None = None,
    max_seqlen_q: int | Tensor = REQUIRED,
    max_seqlen_k: int = REQUIRED,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    out: Tensor = REQUIRED,
    softmax_lse: Tensor | None = None,
    s_dmask: Tensor | None = None,
    *,
    stream: int | None = None,
    implementation_index: int | None = None,
) -> None:
    """As `infinishim.canonical.flash_attn_varlen_func`. `s_dmask` is empty, so nothing is written to it.

    The short form is `(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, out)`.
    """
    if alibi_slopes is not None and isinstance(alibi_slopes, Integral):
        max_seqlen_q, max_seqlen_k, out = _short_form(alibi_slopes, block_table, max_seqlen_q, max_seqlen_k, out)
        alibi_slopes = block_table = None
    if bool(return_attn_probs) == (softmax_lse is None):
        raise _unpaired("return_attn_probs", return_attn_probs, "softmax_lse")
    if deterministic or (return_attn_probs and s_dmask is None):
        _hold_to_upstream(deterministic)
    if s_dmask is not None:
        _expect_empty(s_dmask)
    args = (
        q, k, v, cu_seqlens_q, cu_seqlens_k, None, alibi_slopes, block_table, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, out, softmax_lse,
    )  # fmt: skip
    FLASH_ATTN_VARLEN_FUNC.call(args, stream, implementation_index)


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    kv_cache_dtype: str,
    key_cache: Tensor,
    value_cache: Tensor,
    *,
    stream: int | None = None,
    implementation_index: int | None = None,
) -> None:
    """Copy row t of key and value to slot `slot_mapping[t]` of token-major caches, unless that is negative."""
    args = key, value, slot_mapping, k_scale, v_scale, kv_cache_dtype, key_cache, value_cache
    RESHAPE_AND_CACHE_FLASH.call(args, stream, implementation_index)
