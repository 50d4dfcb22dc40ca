"""Per-sequence key counts, for providers that take no other form of them."""

from collections.abc import Callable, Iterator

import torch

from infinishim.core.platform import Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import Arguments
from infinishim.kernels.attention import Attention


def _must_build(op: Attention) -> bool:
    if op.kv_lens is not None:
        return False
    if op.cu_k is not None:
        return op.table is not None
    return op.kv_len != op.capacity or op.k_new is not None


def key_counts(op: Attention) -> Callable[[Arguments], torch.Tensor | None]:
    """A function from a call's arguments to int32 (B,) counts, or to None where the keys' shape implies them."""
    lens, offsets = op.kv_lens, op.cu_k
    if lens is not None:
        return lambda args: args[lens.position]
    if not _must_build(op):
        return lambda args: None
    if offsets is not None:
        return lambda args: args[offsets.position].diff()
    return lambda args: torch.full((op.batch,), op.kv_len, dtype=torch.int32, device=op.q.device)


def key_counts_cost(op: Attention, platform: Platform) -> Iterator[Reason]:
    if _must_build(op):
        yield Reason("copy", "builds a vector of per-sequence lengths")
