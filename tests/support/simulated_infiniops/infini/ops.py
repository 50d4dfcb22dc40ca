"""A simulator of a small InfiniOps build. It logs its calls, and raises where upstream would abort."""

import torch

from support.upstream import Aborted, decode

calls = []
devices = ["cpu", "cuda"]
error = 0.0
"""Added to every attention result."""


class PagedAttentionInfinilm:
    @staticmethod
    def active_implementation_indices(device):
        return [0] if device in devices else []


def paged_attention_infinilm(
    q, k_cache, v_cache, block_tables, seq_lens, alibi_slopes, scale, out, *, stream=0, implementation_index=None
):
    """Upstream's decode."""
    if q.dtype == torch.float32 or q.shape[-1] not in (64, 128) or block_tables.dtype != seq_lens.dtype:
        raise Aborted
    calls.append(("paged_attention_infinilm", stream))
    out.copy_(decode(q, k_cache, v_cache, block_tables, seq_lens, scale) + error)


def relu(input, out, *, stream=0, implementation_index=None):
    calls.append(("relu", stream))


def gemm(a, b, out, *, stream=0, implementation_index=None):
    calls.append(("gemm", stream))
