"""FlashAttention and FlashInfer through their own public functions, with every view, bound and plan made beforehand."""

import functools
import importlib.util
import itertools
from collections.abc import Callable, Iterator

import torch

from infinishim.canonical.providers import registry
from infinishim.cli.measuring.scene import Scene

Calls = list[Callable[[], torch.Tensor]]
Caches = tuple[torch.Tensor, torch.Tensor]


def installed(name: str) -> bool:
    if name == "flashinfer":
        return importlib.util.find_spec(name) is not None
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


def fa3_calls(scene: Scene, num_splits: int, scheduled: bool = False) -> Calls:
    """With `scheduled`, its tile schedule is computed beforehand, as an engine does once for all layers."""
    from flash_attn_interface import flash_attn_with_kvcache, get_scheduler_metadata

    row, k, v = scene.workload, scene.k_cache.transpose(1, 2), scene.v_cache.transpose(1, 2)
    q, offsets = (scene.q[:, None], None) if row.op == "decode" else (scene.q, scene.cu_q)
    shared = {"cache_seqlens": scene.lens, "cu_seqlens_q": offsets, "causal": True, "num_splits": num_splits}
    max_q, schedule = max(row.q_lens), None
    if scheduled:
        max_k = scene.tables[0].shape[1] * row.page_size  # the bound that the call itself derives
        schedule = get_scheduler_metadata(
            len(row.q_lens), max_q, max_k, row.heads, row.kv_heads, row.head_dim,
            qkv_dtype=q.dtype, page_size=row.page_size, **shared,
        )  # fmt: skip
    call = functools.partial(flash_attn_with_kvcache, q, k, v, max_seqlen_q=max_q, scheduler_metadata=schedule)
    return [functools.partial(call, page_table=table, **shared) for table in scene.tables]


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


@functools.cache
def _workspace() -> torch.Tensor:
    return torch.zeros(2**30, dtype=torch.uint8, device="cuda")


def flashinfer_calls(scene: Scene, wrapper: str, caches: Caches | None = None) -> Calls:
    """Its `fa2` backend, through the tensor-core "decode" wrapper or the "prefill" one, planned for each table."""
    import flashinfer

    row, caches = scene.workload, caches or (scene.k_cache, scene.v_cache)
    counts = [-(-length // row.page_size) for length in row.kv_lens]
    starts = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)
    tails = torch.tensor([(length - 1) % row.page_size + 1 for length in row.kv_lens], dtype=torch.int32)
    offsets = scene.cu_q.int().cpu()
    settings = {"q_data_type": scene.q.dtype, "kv_data_type": caches[0].dtype, "sm_scale": scene.scale}

    def planned(table: torch.Tensor) -> Callable[[], torch.Tensor]:
        pages = starts, table[table >= 0].int(), tails, row.heads, row.kv_heads, row.head_dim, row.page_size
        if wrapper == "decode":
            peer = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                _workspace(), "HND", use_tensor_cores=True, backend="fa2"
            )
            peer.plan(*pages, **settings)
        else:
            peer = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), "HND", backend="fa2")
            peer.plan(offsets, *pages, causal=True, **settings)
        return functools.partial(peer.run, scene.q, caches, out=scene.out)

    return [planned(table) for table in scene.tables]


def fp8_caches(scene: Scene) -> Caches:
    """The caches as e4m3, with a scale of 1. The scene's own are rounded alike, so call this before any check."""
    k, v = (cache.to(torch.float8_e4m3fn) for cache in (scene.k_cache, scene.v_cache))
    scene.k_cache.copy_(k)
    scene.v_cache.copy_(v)
    return k, v


def fa3_variants(scene: Scene) -> Iterator[Calls]:
    """The ways to call it, of which the fastest counts."""
    for num_splits, scheduled in itertools.product((0, 1), (True, False)):
        yield fa3_calls(scene, num_splits, scheduled)


def flashinfer_variants(scene: Scene, caches: Caches | None = None) -> Iterator[Calls]:
    """The ways to call it, of which the fastest counts."""
    for wrapper in ("decode", "prefill") if max(scene.workload.q_lens) == 1 else ("prefill",):
        yield flashinfer_calls(scene, wrapper, caches)
