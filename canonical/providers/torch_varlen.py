"""torch's own variable-length attention, a copy of FlashAttention 2 that takes pages safely from torch 2.13."""

import importlib
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from infinishim.canonical.providers.fa2 import KERNEL_RULES, varlen_bounds
from infinishim.canonical.providers.key_counts import key_counts, key_counts_cost
from infinishim.canonical.providers.provider import Implementation, Provider
from infinishim.core.errors import ProviderRefusedError
from infinishim.core.options import unsupported
from infinishim.core.platform import H100, Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import Arguments, Runner, viewer
from infinishim.kernels.attention import Attention


def _varlen_attn_out() -> Callable[..., Any]:
    return importlib.import_module("torch.nn.attention.varlen").varlen_attn_out


def _load() -> str:
    try:
        paged = "block_table" in inspect.signature(_varlen_attn_out()).parameters
    except (ImportError, AttributeError):
        paged = False
    # 2.12 has pages, but its kernel does not take the `num_splits` that keeps them right.
    if not paged or tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 13):
        raise ModuleNotFoundError(f"torch {torch.__version__} has no usable paged attention; needs 2.13 or later")
    return f"torch {torch.__version__}"


def _features(op: Attention, platform: Platform) -> Iterator[Reason]:
    if op.cu_q is None and op.table is None:
        yield unsupported("a dense cache")
    if op.cu_q is None and not op.is_decode:
        yield unsupported("several batched queries per sequence")


def _offsets_cost(op: Attention, platform: Platform) -> Iterator[Reason]:
    if op.cu_q is None:
        yield Reason("copy", "builds the offsets 0 to batch")


def _prepare(op: Attention, platform: Platform) -> Runner:
    attend = _varlen_attn_out()
    swapped_kernel = getattr(torch.nn.attention, "current_flash_attention_impl", lambda: None)
    q, out = (op.q.squeeze(1), op.out.squeeze(1)) if op.cu_q is None else (op.q, op.out)
    tensors, counts = viewer(out, q, op.k, op.v, op.cu_q, op.cu_k, op.table), key_counts(op)
    max_q, max_k = varlen_bounds(op)

    def run(args: Arguments) -> None:
        if name := swapped_kernel():
            raise ProviderRefusedError(f"torch's kernel has been swapped for {name}, whose rules differ")
        out, q, k, v, cu_q, cu_k, table = tensors(args)
        if cu_q is None:
            cu_q = torch.arange(op.batch + 1, dtype=torch.int32, device=q.device)
        used = counts(args)
        if used is None and table is not None:
            used = torch.full_like(cu_q[1:], op.capacity)
        attend(
            out, q, k, v, cu_q, cu_q if cu_k is None else cu_k, max_q, max_k, scale=op.scale,
            window_size=(op.window_left, op.window_right), enable_gqa=op.group > 1, seqused_k=used,
            block_table=table, num_splits=1,  # splitting has left rows unwritten
        )  # fmt: skip

    return run


PROVIDER = Provider(
    "torch",
    "torch's built-in varlen attention",
    {
        Attention: Implementation(
            _prepare, (*KERNEL_RULES, _features), (key_counts_cost, _offsets_cost), ("window_left", "window_right")
        )
    },
    H100,
    _load,
)
