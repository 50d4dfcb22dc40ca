"""FlashAttention 2 and 4 through their own public functions, with every view and bound made beforehand."""

import functools
import itertools
from collections.abc import Callable

import torch

from infinishim.canonical.providers import registry
from infinishim.cli.measuring.scene import Scene

Calls = list[Callable[[], torch.Tensor]]


def installed(name: str) -> bool:
    return not registry.status(name).problem


def fa2_calls(scene: Scene) -> Calls:
    from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

    row, k, v = scene.workload, scene.k_cache.transpose(1, 2), scene.v_cache.transpose(1, 2)
    if row.op == "decode":
        call = functools.partial(flash_attn_with_kvcache, scene.q[:, None], k, v, cache_seqlens=scene.lens, causal=True)
    else:
        cu_k = scene.lens.new_tensor([0, *itertools.accumulate(row.kv_lens)])
        bounds = max(row.q_lens), max(row.kv_lens)
        call = functools.partial(flash_attn_varlen_func, scene.q, k, v, scene.cu_q, cu_k, *bounds, causal=True)
    return [functools.partial(call, block_table=table) for table in scene.tables]


def fa4_calls(scene: Scene, num_splits: int) -> Calls:
    from flash_attn.cute import flash_attn_varlen_func

    row, k, v = scene.workload, scene.k_cache.transpose(1, 2), scene.v_cache.transpose(1, 2)
    q, offsets = (scene.q[:, None], None) if row.op == "decode" else (scene.q, scene.cu_q)
    max_q, max_k = max(row.q_lens), max(row.kv_lens)

    def call(table: torch.Tensor) -> torch.Tensor:
        return flash_attn_varlen_func(
            q, k, v, cu_seqlens_q=offsets, max_seqlen_q=max_q, max_seqlen_k=max_k, seqused_k=scene.lens,
            page_table=table, causal=True, num_splits=num_splits,
        )[0]  # fmt: skip

    return [functools.partial(call, table) for table in scene.tables]
