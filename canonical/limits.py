"""What "canonical" means: the limits of the FlashAttention contract, which each provider narrows."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TypeVar

from infinishim.core.errors import InvalidCallError
from infinishim.core.platform import CPU, Platform
from infinishim.core.reasons import Reason
from infinishim.core.specs import TensorSpec
from infinishim.kernels.attention import Attention
from infinishim.kernels.cache_write import CacheWrite

MAX_HEAD_DIM = 256

Op = TypeVar("Op")


def _index_layout(spec: TensorSpec, dtype: str) -> Iterator[Reason]:
    if spec.dtype != dtype:
        yield Reason(
            "index-dtype",
            f"{spec.name} is {spec.dtype}; needs {dtype}",
            f"build the index tensors as {dtype}",
        )
    if not spec.last_is_dense:
        yield Reason(
            "index-stride",
            f"{spec.name} has last stride {spec.strides[-1]}; needs 1",
            "keep the index tensors contiguous",
        )


def int32_indices(op: Attention, platform: Platform) -> Iterator[Reason]:
    for spec in op.indices:
        yield from _index_layout(spec, "int32")


def dense_rows(op: Attention | CacheWrite, platform: Platform) -> Iterator[Reason]:
    for spec in op.data:
        if not spec.last_is_dense:
            yield Reason(
                "last-stride",
                f"{spec.name} has last stride {spec.strides[-1]}; needs 1",
                "make the head dimension the innermost one",
            )


def head_size_remedy(op: Attention | CacheWrite, for_legacy: str) -> str:
    """A call of `infinishim.canonical` has no legacy route to stay on."""
    return "allow the provider native or sdpa, which take any head sizes" if op.any_head_sizes else for_legacy


def equal_head_sizes(op: Attention | CacheWrite, platform: Platform) -> Iterator[Reason]:
    keys, values = op.k.shape[-1], op.v.shape[-1]
    if keys != values:
        yield Reason(
            "value-dim",
            f"{op.v.name} has head size {values}; needs {op.k.name}'s {keys}",
            head_size_remedy(op, "pad the values to the key size, or keep this call on legacy"),
        )


def small_heads(op: Attention, platform: Platform) -> Iterator[Reason]:
    if op.head_dim > MAX_HEAD_DIM:
        yield Reason(
            "head-dim",
            f"head size is {op.head_dim}; needs at most {MAX_HEAD_DIM}",
            head_size_remedy(op, "keep this call on legacy: no canonical operator takes heads this wide"),
        )


def attention_limits(op: Attention, platform: Platform) -> Iterator[Reason]:
    for rule in (int32_indices, equal_head_sizes, small_heads, dense_rows):
        yield from rule(op, platform)


def cache_write_limits(op: CacheWrite, platform: Platform) -> Iterator[Reason]:
    yield from _index_layout(op.slots, "int64")
    yield from equal_head_sizes(op, platform)
    yield from dense_rows(op, platform)


def contract_limits(op: Attention, platform: Platform) -> Iterator[Reason]:
    """`attention_limits`, less those on head sizes for a call of `infinishim.canonical`, whose contract has none."""
    if not op.any_head_sizes:
        return attention_limits(op, platform)
    return chain(int32_indices(op, platform), dense_rows(op, platform))


def write_contract_limits(op: CacheWrite, platform: Platform) -> Iterator[Reason]:
    """As `contract_limits`, for the cache write."""
    if not op.any_head_sizes:
        return cache_write_limits(op, platform)
    return chain(_index_layout(op.slots, "int64"), dense_rows(op, platform))


def within(limits: Callable[[Op, Platform], Iterable[Reason]], op: Op) -> Op:
    """`op`, if it keeps to `limits`. For a call made by a canonical name, they are the contract."""
    if broken := [reason.message for reason in limits(op, CPU)]:
        raise InvalidCallError(". ".join(broken))
    return op
