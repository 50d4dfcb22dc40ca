"""FlashAttention 2, through its extension module: the public functions cannot write into a given `out`."""

import importlib
import re
from collections.abc import Iterator
from typing import Any

from infinishim.canonical.limits import attention_limits
from infinishim.canonical.providers.key_counts import key_counts, key_counts_cost
from infinishim.canonical.providers.provider import Implementation, Provider, refusing_if_compiled_out
from infinishim.canonical.providers.rules import (
    aligned,
    block_size_multiple,
    half_precision,
    head_dim_multiple,
    lse_copy,
    positive_scale,
    runs_on,
)
from infinishim.core.options import unsupported
from infinishim.core.platform import H100, Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import Arguments, Runner, viewer
from infinishim.kernels.attention import Attention

_MAX_SPLITS = 128

_after_2_8_3 = False
"""Later builds add an argument to `varlen_fwd` and read paged decode lengths on the host."""


def _load() -> str:
    global _after_2_8_3
    package = importlib.import_module("flash_attn")
    if getattr(package, "__name__", "").startswith("infinishim."):
        raise ModuleNotFoundError("flash_attn is infinishim's own stand-in in this process")
    # FlashAttention 4 alone makes that import succeed, as an empty namespace.
    if not hasattr(package, "flash_attn_with_kvcache"):
        raise ModuleNotFoundError(name="flash-attn 2")
    importlib.import_module("flash_attn_2_cuda")
    version = tuple(map(int, re.findall(r"\d+", package.__version__)[:3]))
    if version[:2] != (2, 8):
        raise ImportError(f"flash-attn is {package.__version__}; needs 2.8, whose extension's arguments we know")
    _after_2_8_3 = version > (2, 8, 3)
    return f"flash-attn {package.__version__}"


def _features(op: Attention, platform: Platform) -> Iterator[Reason]:
    if op.leftpad is not None and op.table is not None:
        yield unsupported(f"{op.leftpad.name} with a paged cache")
    if op.alibi is not None and not op.alibi.last_is_dense:
        yield Reason("last-stride", f"{op.alibi.name} is strided; needs last stride 1", "keep the slopes contiguous")
    if op.alibi is not None and op.lse is not None and op.causal:
        yield unsupported("the log-sum-exp of causal ALiBi scores, which this provider shifts by a constant")
    if op.cu_q is None:
        # The extension takes the cache's length for "unbounded", which these calls can tell apart.
        windows = (op.window_left, op.window_right)
        local = max(windows) >= 0 and windows != (-1, 0)
        if op.q.shape[1] > op.capacity and (local or op.k_new is not None):
            yield unsupported("more queries than the cache has positions")
        if op.cos is not None and not op.causal and max(windows) >= op.capacity:
            yield unsupported("rotary with a window wider than the cache")


def _rotary_tables(op: Attention, platform: Platform) -> Iterator[Reason]:
    if op.cos is None or op.sin is None:
        return
    rows, pairs = op.cos.shape
    if pairs % 8 or rows < op.capacity or not (op.cos.is_contiguous and op.sin.is_contiguous):
        yield Reason(
            "rotary-table",
            f"{op.cos.name} is {op.cos}; needs to be contiguous, with at least {op.capacity} rows and "
            "a multiple of 8 columns",
            "build contiguous rotary tables that cover the whole cache",
        )


def _costs(op: Attention, platform: Platform) -> Iterator[Reason]:
    if op.cu_q is None:
        yield from key_counts_cost(op, platform)
    if _after_2_8_3 and op.cu_q is None and op.table is not None:
        yield Reason("host-sync", "reads the longest length on the host")


def _prepare_kvcache(op: Attention, fwd_kvcache: Any) -> Runner:
    # One query sees the same keys whatever the right bound; saying so lets the extension fold the heads.
    right = -1 if op.causal or op.is_decode else op.window_right
    out = op.out
    if op.is_decode and op.group > 1 and op.window_left < 0 and op.alibi is None:
        # The extension then treats a group's heads as queries, and wants `out` as (B, G, Hk, D).
        batch_stride, _, head_stride, _ = out.strides
        out = out.as_strided(
            (op.batch, op.group, op.kv_heads, op.head_dim),
            (batch_stride, head_stride, op.group * head_stride, 1),
        )
    data, counts = viewer(op.q, op.k, op.v, op.k_new, op.v_new), key_counts(op)
    rest = viewer(op.cos, op.sin, op.batch_idx, op.leftpad, op.table, op.alibi, out)
    options = (
        op.scale,
        op.causal,
        op.window_left,
        right,
        op.softcap,
        op.interleaved,
        min(op.num_splits, _MAX_SPLITS),
    )

    def run(args: Arguments) -> None:
        _, lse = fwd_kvcache(*data(args), counts(args), *rest(args), *options)
        if op.lse is not None:
            args[op.lse.position].copy_(lse)

    return run


def varlen_bounds(op: Attention) -> tuple[int, int]:
    """`max_seqlen_q` and `max_seqlen_k`, loosened past two traps."""
    queries = op.q.shape[1] if op.cu_q is None else min(op.max_q or op.query_tokens, op.query_tokens)
    # With a bound of 1 the kernel assumes one query per sequence, and may leave `out` unwritten.
    max_q = max(2, queries)
    # It takes this bound for "no window", so it must pass every distance from a query to a key.
    return max_q, max(op.max_k or op.capacity, max_q)


def _prepare_varlen(op: Attention, varlen_fwd: Any) -> Runner:
    max_q, max_k = varlen_bounds(op)
    # A paged call with per-sequence lengths still needs key offsets, but never uses their values.
    tensors = viewer(op.q, op.k, op.v, op.out, op.cu_q, op.cu_k or op.cu_q, op.kv_lens, None, op.table, op.alibi)
    options = (
        max_q,
        max_k,
        0.0,
        op.scale,
        False,
        op.causal,
        op.window_left,
        op.window_right,
        op.softcap,
        False,
        None,
    )
    splits = (0,) if _after_2_8_3 else ()

    def run(args: Arguments) -> None:
        lse = varlen_fwd(*tensors(args), *options, *splits)[1]
        if op.lse is not None:
            args[op.lse.position].copy_(lse)

    return run


def _prepare(op: Attention, platform: Platform) -> Runner:
    extension = importlib.import_module("flash_attn_2_cuda")
    if op.cu_q is None:
        return _prepare_kvcache(op, refusing_if_compiled_out(extension.fwd_kvcache))
    return _prepare_varlen(op, refusing_if_compiled_out(extension.varlen_fwd))


KERNEL_RULES = (
    runs_on("nvidia", (8, 0)),
    half_precision,
    block_size_multiple(256),
    attention_limits,
    head_dim_multiple(8),
    aligned,
    positive_scale,
)

OPTIONS = ("window_left", "window_right", "softcap", "alibi", "lse", "batch_idx", "leftpad", "k_new", "cos")
"""Those of flash-attn 2.8's Python functions."""

PROVIDER = Provider(
    "fa2",
    "FlashAttention 2.8",
    {Attention: Implementation(_prepare, (*KERNEL_RULES, _features, _rotary_tables), (_costs, lse_copy), OPTIONS)},
    H100,
    _load,
    verified="H100",
)
