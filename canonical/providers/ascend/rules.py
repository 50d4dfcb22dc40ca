"""What CANN takes, as far as metadata can tell, and what a call costs."""

from collections.abc import Iterator

from infinishim.canonical.limits import attention_limits
from infinishim.canonical.providers.rules import (
    aligned,
    block_size_multiple,
    half_precision,
    head_dim_multiple,
    lse_copy,
    runs_on,
)
from infinishim.core.options import unsupported
from infinishim.core.platform import Platform
from infinishim.core.reasons import Reason
from infinishim.kernels.attention import Attention

_multiple_of_16 = head_dim_multiple(16)


def is_head_major(op: Attention) -> bool:
    """Whether CANN gets the pages as (N, Hk, P, D), not as (N, P, Hk * D)."""
    caches = op.k, op.v
    paged_by_head = op.table is not None and all(cache.transpose(1, 2).is_contiguous for cache in caches)
    return paged_by_head and not all(cache.is_contiguous for cache in caches)


def _features(op: Attention, platform: Platform) -> Iterator[Reason]:
    # CANN has a band mode, but ignores it when decoding and does not say whether a query counts towards it.
    if op.window_right > 0 and not op.is_decode and op.window_left < 0:
        yield unsupported("a sliding window")
    if op.table is None and op.cu_q is None:
        yield unsupported("a cache that is not paged")


def _heads(op: Attention, platform: Platform) -> Iterator[Reason]:
    for what, seen, most in (
        ("the number of query heads", op.heads, 256),
        ("the number of query heads per KV head", op.group, 64),
        ("KV heads times head size", op.kv_heads * op.head_dim if op.table and not is_head_major(op) else 0, 65535),
    ):
        if seen > most:
            yield Reason("head-count", f"{what} is {seen}; needs at most {most}", "shard the heads over more devices")


def _head_size(op: Attention, platform: Platform) -> Iterator[Reason]:
    if op.is_decode:
        yield from _multiple_of_16(op, platform)
    elif op.head_dim not in (64, 128) and not (op.head_dim == 192 and op.group == 1 and op.table is None):
        yield Reason(
            "head-dim",
            f"head size is {op.head_dim}; prefill needs 64 or 128, or 192 with neither pages nor grouped heads",
            f"pad the heads to {64 if op.head_dim < 64 else 128}"
            if op.head_dim < 128
            else "leave prefill to another provider; decode can stay on this one",
        )


def _cache(op: Attention, platform: Platform) -> Iterator[Reason]:
    if op.page_size is None:
        return
    most = 512 if op.is_decode else 1024
    if op.page_size > most:
        yield Reason(
            "block-size",
            f"block size is {op.page_size}; needs at most {most}",
            "allocate the cache with block_size=128",
        )
    for cache in (op.k, op.v):
        if not cache.is_contiguous and not is_head_major(op):
            yield Reason(
                "cache-layout",
                f"{cache.name} has strides {cache.strides} as (blocks, block_size, kv_heads, head_dim); needs "
                "both caches contiguous in that order, or both as (blocks, kv_heads, block_size, head_dim)",
                "allocate each cache as a tensor of its own",
            )
    # Documented for decode. Nothing says that prefill's offsets are wider.
    if op.k.numel >= 2**31:
        yield Reason(
            "pool-size",
            f"{op.k.name} has {op.k.numel} elements; needs fewer than 2**31",
            "give each layer a cache of its own, or allocate fewer blocks",
        )


def _costs(op: Attention, platform: Platform) -> Iterator[Reason]:
    yield Reason("host-sync", "reads the lengths on the host, once")
    if op.cu_q is not None:
        yield Reason("copy", "joins the query offsets and the key lengths for that one read")
    if op.table is not None:
        yield Reason("copy", f"copies the used part of {op.table.name}, to replace its padding")
        yield Reason(
            "copy",
            "unless finite_cache=True, gathers each sequence's last page to look for NaN, and all the pages "
            "of a sequence that has one there",
        )
    for spec in op.data:
        if not spec.is_contiguous and not (is_head_major(op) and spec in (op.k, op.v)):
            yield Reason("copy", f"{spec.name} is not contiguous, so it goes through a temporary")


RULES = (
    runs_on("ascend"),
    half_precision,
    attention_limits,
    block_size_multiple(16),
    aligned,
    _features,
    _heads,
    _head_size,
    _cache,
)
COSTS = (_costs, lse_copy)
OPTIONS = ("window_right", "lse")
