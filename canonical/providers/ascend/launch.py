"""Run an accepted call as `npu_fused_infer_attention_score`."""

import functools
import importlib
import os
from typing import Any

import torch
from torch import Tensor

from infinishim.canonical.providers.ascend.batches import Batch, count_blind, cut, query_rows
from infinishim.canonical.providers.ascend.lengths import fetch
from infinishim.canonical.providers.ascend.rules import is_head_major
from infinishim.core.errors import ProviderRefusedError
from infinishim.core.platform import Platform
from infinishim.core.policy import current
from infinishim.core.views import Arguments, Runner, viewer
from infinishim.kernels.attention import Attention

_BOTTOM_RIGHT_CAUSAL = 3
_SHAPE_ERROR = "561002"
"""In the message of an error that CANN raises while checking arguments, before it launches."""


@functools.cache
def _causal_mask(device: torch.device) -> Tensor:
    """The one mask that CANN wants whatever the lengths. 1 hides a key."""
    return torch.ones(2048, 2048, dtype=torch.int8, device="cpu").triu_(1).to(device)


def _merge_heads(cache: Tensor) -> Tensor:
    """(N, P, Hk, D) viewed as (N, P, Hk * D). CANN would read four axes as (N, Hk, P, D)."""
    return cache.view(*cache.shape[:2], -1)


def _heads_first(cache: Tensor) -> Tensor:
    """(N, P, Hk, D) as (N, Hk, P, D): a view of a head-major cache, and a copy only of `_clean_copy`'s pages."""
    return cache.transpose(1, 2).contiguous()


def _clean_copy(cache: Tensor, pages: Tensor, length: int) -> Tensor:
    """One sequence's pages in order, with zeros behind its last token."""
    copy = cache.index_select(0, pages)
    copy.flatten(0, 1)[length:] = 0
    return copy


def _paged_keys(batch: Batch, k: Tensor, v: Tensor, table: Tensor, head_major: bool) -> dict[str, Any]:
    lengths, page_size = batch.key_lengths(), k.shape[1]
    # CANN checks no page id, and does not say that it leaves those past a sequence's end alone.
    table = table[batch.sequences, : -(-max(lengths) // page_size)].clamp(0, len(k) - 1).contiguous()
    if batch.gathered:
        k, v = (_clean_copy(cache, table[0], lengths[0]) for cache in (k, v))
        table = torch.arange(len(k), dtype=torch.int32, device=k.device)[None]
    arranged = _heads_first if head_major else _merge_heads
    return {
        "key": arranged(k),
        "value": arranged(v),
        "actual_seq_lengths_kv": lengths,
        "block_table": table,
        "block_size": page_size,
    }


def _packed_keys(batch: Batch, k: Tensor, v: Tensor) -> dict[str, Any]:
    return {
        "key": k[batch.keys].contiguous(),
        "value": v[batch.keys].contiguous(),
        "actual_seq_lengths_kv": batch.key_ends(),
    }


def _queries(op: Attention, batch: Batch, q: Tensor, out: Tensor, lse: Tensor | None) -> dict[str, Any]:
    """From q and out as (T, H, D), and lse as (T, H, 1)."""

    def rows(tensor: Tensor) -> Tensor:
        part = tensor[batch.rows]
        return part.unsqueeze(2) if op.is_decode else part

    arguments: dict[str, Any] = {
        "query": rows(q),
        "input_layout": "BNSD" if op.is_decode else "TND",
        "softmax_lse_flag": lse is not None,
        "out": [rows(out), q.new_empty(1, dtype=torch.float32) if lse is None else rows(lse)],
    }
    if not op.is_decode:
        arguments["actual_seq_lengths"] = batch.query_ends()
        if op.causal:
            arguments.update(sparse_mode=_BOTTOM_RIGHT_CAUSAL, atten_mask=_causal_mask(q.device))
    return arguments


def _deliver(result: Tensor, target: Tensor, written: slice) -> None:
    """Copy rows of a (T, H, size) temporary into a packed or batched `target`."""
    if target.ndim == 3:
        target[written] = result[written]
    else:
        target.copy_(result.view(target.shape))


def prepare(op: Attention, platform: Platform) -> Runner:
    attend = importlib.import_module("torch_npu").npu_fused_infer_attention_score.out
    tensors = viewer(op.q, op.k, op.v, op.table, op.out, op.lse)
    # Whether CANN keeps a page's unused slots out of the result is not documented. Plans are kept per policy.
    look_for_nan = op.table is not None and not current().finite_cache
    constants = {"num_heads": op.heads, "num_key_value_heads": op.kv_heads, "scale": op.scale}
    packed = (op.query_tokens, op.heads, op.head_dim)
    head_major = is_head_major(op)
    # At this level CANN checks shapes in the queued task, so its verdict on a new layout has to be waited for.
    await_verdict = os.environ.get("TASK_QUEUE_ENABLE") == "2"

    def run(args: Arguments) -> None:
        nonlocal await_verdict
        q, k, v, table, out, lse = tensors(args)
        spans, tainted = fetch(op, args, look_for_nan)
        rows = query_rows(op, spans)
        q = q.contiguous().view(packed)
        result = out.view(packed) if op.out.is_contiguous else q.new_empty(packed)
        totals = None if lse is None else lse.new_full((*packed[:2], 1), torch.inf)
        for done, batch in enumerate(cut(op, rows, spans, tainted)):
            keys = _packed_keys(batch, k, v) if table is None else _paged_keys(batch, k, v, table, head_major)
            try:
                attend(**_queries(op, batch, q, result, totals), **keys, **constants)
                if await_verdict:
                    torch.npu.synchronize()  # type: ignore[attr-defined]
                    await_verdict = False
            except RuntimeError as error:
                if _SHAPE_ERROR in str(error) and not done:  # releases of CANN differ in what they take
                    raise ProviderRefusedError(f"CANN rejects the call: {error}") from error
                raise
        for own, span in zip(rows, spans, strict=True):
            if blind := count_blind(op, own, span):
                result[own.start : own.start + blind] = 0
        written = slice(rows[0].start, rows[-1].stop)
        if not op.out.is_contiguous:
            _deliver(result, out, written)
        if totals is not None:
            _deliver(totals, lse.transpose(-1, -2).unsqueeze(-1), written)

    return run
