"""What `target=` can name: any provider, or upstream's own canonical contract."""

from collections.abc import Iterable, Iterator
from typing import NoReturn

from infinishim.canonical.limits import attention_limits, cache_write_limits
from infinishim.canonical.providers import fa2, registry
from infinishim.canonical.providers.infiniops.limits import REPACK
from infinishim.canonical.providers.provider import Implementation, Provider
from infinishim.canonical.providers.rules import (
    aligned,
    block_size_multiple,
    half_precision,
    head_dim_multiple,
)
from infinishim.core.operation import Operation
from infinishim.core.options import unsupported
from infinishim.core.platform import H100, Platform
from infinishim.core.reasons import Reason
from infinishim.core.specs import TensorSpec
from infinishim.kernels.attention import Attention
from infinishim.kernels.cache_write import CacheWrite

_multiple_of_8 = head_dim_multiple(8)


def _last_strides(specs: Iterable[TensorSpec]) -> Iterator[Reason]:
    """Upstream reads the stride of a last axis of size 1 too, which our own limits pass over."""
    for spec in specs:
        if spec.last_is_dense and spec.strides[-1] != 1:
            message = f"{spec.name} has last stride {spec.strides[-1]}; needs 1, even on an axis of size 1"
            yield Reason("last-stride", message, "make the last axis the innermost one")


def _cache_write(op: CacheWrite, platform: Platform) -> Iterator[Reason]:
    return _last_strides((*op.data, op.slots))


def _attention(op: Attention, platform: Platform) -> Iterator[Reason]:
    summed = op.kv_lens if op.cu_q is not None else None  # into a new tensor
    for spec in filter(None, (*op.indices, op.alibi)):
        if spec is not summed and (spec.last_is_dense or spec is op.alibi) and not spec.is_strictly_contiguous:
            needed = "to be contiguous" + ", in axes of size 1 too" * spec.is_contiguous
            yield Reason(
                "index-stride",
                f"{spec.name} has strides {spec.strides}; needs {needed}",
                REPACK if spec.is_contiguous else "keep the index tensors contiguous",
            )
    yield from _last_strides(op.data)
    if op.table is not None and not op.k.numel:
        yield Reason("empty-batch", f"{op.k.name} is empty; needs a page", "skip the call for an empty cache")
    if not op.batch or not op.query_tokens:
        yield Reason("empty-batch", "the batch is empty; needs a sequence", "skip the call for an empty batch")
    if op.cu_q is not None:
        yield from _multiple_of_8(op, platform)
        if op.softcap:
            yield unsupported("softcap on packed queries")


def _costs(op: Attention, platform: Platform) -> Iterator[Reason]:
    if op.cu_q is not None and op.cu_k is None:
        yield Reason("copy", "needs key offsets, which are a new tensor summed from the lengths")


def _never_runs(op: Operation, platform: Platform) -> NoReturn:
    raise RuntimeError("a target only judges calls")


_INFINIOPS = Provider(
    "infiniops",
    "upstream's canonical infini.ops operators",
    {
        Attention: Implementation(
            _never_runs,
            (half_precision, block_size_multiple(256), attention_limits, aligned, _attention),
            (_costs,),
            fa2.OPTIONS,
        ),
        CacheWrite: Implementation(_never_runs, (cache_write_limits, _cache_write)),
        Operation: Implementation(_never_runs),
    },
    H100,
)


def target_names() -> tuple[str, ...]:
    return tuple(dict.fromkeys((_INFINIOPS.name, *registry.names())))


def target_named(name: str) -> Provider:
    if name == _INFINIOPS.name:
        return _INFINIOPS
    if name not in registry.names():
        raise ValueError(f"target is {name!r}; needs one of {', '.join(target_names())}")
    provider = registry.provider(name)
    if provider is None:
        raise ValueError(f"target is {name!r}, but {registry.status(name).problem}")
    return provider
