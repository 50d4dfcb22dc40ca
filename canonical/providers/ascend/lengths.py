"""Everything that the host must know about a call, fetched in one transfer."""

from array import array

import torch
from torch import Tensor

from infinishim.core.views import Arguments, viewer
from infinishim.kernels.attention import Attention
from infinishim.kernels.attention.lengths import Span, spans


def _last_page_is_tainted(op: Attention, args: Arguments) -> Tensor:
    """(B,) int32, on the device: 1 where a sequence's last page holds NaN or infinity."""
    k, v, table, lengths, cu_k = viewer(op.k, op.v, op.table, op.kv_lens, op.cu_k)(args)
    if lengths is None:
        lengths = table.new_full((op.batch,), op.kv_len) if cu_k is None else cu_k[1:] - cu_k[:-1]
    columns = ((lengths.long() - 1) // k.shape[1]).clamp(0, table.shape[1] - 1)
    pages = table.gather(1, columns[:, None])[:, 0].clamp(0, len(k) - 1)
    k_sum, v_sum = (cache.index_select(0, pages).sum((1, 2, 3), dtype=torch.float32) for cache in (k, v))
    return (~(k_sum + v_sum).isfinite()).int()


def fetch(op: Attention, args: Arguments, look_for_nan: bool) -> tuple[list[Span], list[int]]:
    """Each sequence's span, and whether its last page is tainted. This is the call's one host sync."""
    specs = [spec for spec in (op.cu_q, op.cu_k, op.kv_lens) if spec is not None]
    vectors = viewer(*specs)(args)
    if look_for_nan:
        vectors.append(_last_page_is_tainted(op, args))
    values = (vectors[0] if len(vectors) == 1 else torch.cat(vectors)).tolist() if vectors else []
    on_host = list(args)
    for spec in specs:
        # `spans` asks a vector for `tolist` alone, which an array answers without the device.
        on_host[spec.position], values = array("q", values[: spec.numel]), values[spec.numel :]
    return spans(op, on_host), values or [0] * op.batch
