"""Build the tensors of a case, on the host."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor

from infinishim.core.operation import Operation
from infinishim.core.specs import TensorSpec
from infinishim.dispatch.arguments import describe
from infinishim.kernels.attention import Attention
from infinishim.kernels.cache_write import CacheWrite

HEADS, KV_HEADS = 8, 2
_STALE = 100.0
"""In the slots that hold no key: finite, and large enough to show in any result that it reaches."""


@dataclass
class Inputs:
    """One call. Tensors are named after the fields of its operation, and stand among its arguments in order."""

    tensors: dict[str, Tensor]
    from_specs: Callable[[dict[str, Any]], Operation]
    outputs: tuple[str, ...]
    strides: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For the tensors that must not be contiguous on the device."""

    def operation(self, tensors: Mapping[str, Tensor]) -> Operation:
        """A new description of the call, on its own tensors or on copies of them."""
        return self.from_specs({name: describe(name, at, t) for at, (name, t) in enumerate(tensors.items())})


@dataclass(frozen=True)
class Case(ABC):
    """What every case states. A case is tried with each of `page_sizes` until the provider takes one."""

    name: str
    dtype: torch.dtype = torch.float16
    head_dim: int = 64
    page_sizes: tuple[int, ...] = (256, 128, 64, 32, 16)
    fused: bool = False
    """Whether the per-token tensors are slices of wider ones, as after a fused projection."""
    nan: bool = False
    """Whether unused slots hold NaN. If not, the case runs under `finite_cache=True`."""
    replayed: bool = False
    """Whether to take the result from a graph captured with other values, where the provider allows one."""

    @abstractmethod
    def build(self, page_size: int, seed: int) -> Inputs:
        """Every seed gives the same metadata and other values."""

    def _random(self, generator: torch.Generator, *shape: int) -> Tensor:
        values = torch.randn(*shape, self.head_dim, generator=generator, dtype=torch.float32, device="cpu")
        return values.to(self.dtype)

    def _pool(self, pages: int, page_size: int) -> Tensor:
        shape = (pages, page_size, KV_HEADS, self.head_dim)
        return torch.full(shape, torch.nan if self.nan else _STALE, dtype=self.dtype, device="cpu")

    def _fused_strides(self, tensors: Mapping[str, Tensor], *names: str) -> dict[str, tuple[int, ...]]:
        wide = (HEADS + 2 * KV_HEADS) * self.head_dim
        return {name: (*[wide] * (tensors[name].ndim - 2), self.head_dim, 1) for name in names if self.fused}


@dataclass(frozen=True)
class AttentionCase(Case):
    """Sequences with `keys` cached keys each, and `queries` packed queries; without those, it is decode."""

    keys: tuple[int, ...] = (130, 1, 256, 300)
    queries: tuple[int, ...] = ()
    options: Mapping[str, Any] = field(default_factory=lambda: {"window_right": 0})
    """Scalar fields of the operation."""
    cache: Literal["paged", "packed", "head-major", "shared", "large", "far"] = "paged"
    """"shared" gives every sequence one first page; "large" is 64 MiB; "far" spans over 2**31 elements."""
    offsets: bool = False
    """Whether paged lengths come as cumulative offsets, with bounds, as FlashAttention's varlen has them."""
    index_dtype: torch.dtype = torch.int32
    spare_rows: int = 0
    extra: Literal["", "alibi", "lse", "append"] = ""

    def build(self, page_size: int, seed: int) -> Inputs:
        generator = torch.Generator().manual_seed(seed)
        order = -1 if seed % 2 else 1
        keys, queries = self.keys[::order], self.queries[::order]
        rows = (sum(queries) + self.spare_rows,) if queries else (len(keys), 1)
        q = self._random(generator, *rows, HEADS)
        tensors = {"q": q, "out": torch.full_like(q, torch.nan), **self._keys(generator, keys, page_size)}
        # Not the default, so that a provider that drops the scale is found out.
        options = {"scale": 0.8 * self.head_dim**-0.5, **self.options}
        if queries:
            tensors["cu_q"] = self._indices([0, *accumulate(queries)])
        if self.offsets or self.cache == "packed":
            tensors["cu_k"] = self._indices([0, *accumulate(keys)])
            options.update(max_q=max(queries), max_k=max(keys))
        else:
            tensors["kv_lens"] = self._indices(keys)

        outputs: tuple[str, ...] = ("out",)
        if self.extra == "alibi":  # the upper heads of a model twice as wide, as its second shard has them
            tensors["alibi"] = 2 ** -(torch.arange(HEADS + 1, 2 * HEADS + 1, device="cpu").float() / 2)
        elif self.extra == "lse":
            tensors["lse"] = q.new_full((HEADS, len(q)), torch.nan, dtype=torch.float32)
            outputs += ("lse",)
        elif self.extra == "append":
            tensors.update({name: self._random(generator, len(keys), 1, KV_HEADS) for name in ("k_new", "v_new")})
            outputs += ("k", "v")
        strides = self._fused_strides(tensors, "q", "out")
        if self.cache == "far":
            strides.update(dict.fromkeys("kv", (2**30, *tensors["k"].stride()[1:])))

        def operation(specs: dict[str, TensorSpec]) -> Attention:
            views = {name: specs[name].transpose(1, 2) for name in "kv" if self.cache == "head-major"}
            return Attention(**specs | views | options)  # type: ignore[arg-type]

        return Inputs(tensors, operation, outputs, strides)

    def _indices(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=self.index_dtype, device="cpu")

    def _keys(self, generator: torch.Generator, keys: Sequence[int], page_size: int) -> dict[str, Tensor]:
        if self.cache == "packed":
            return {name: self._random(generator, sum(keys), KV_HEADS) for name in "kv"}
        counts = [-(-(length + (self.extra == "append")) // page_size) for length in keys]
        size = {
            "shared": sum(counts) - len(counts) + 1,
            "large": 2**25 // (page_size * KV_HEADS * self.head_dim),
            "far": 3,
        }.get(self.cache, sum(counts) + 2)
        free = (
            list(range(size))
            if self.cache == "far"
            else torch.randperm(size, generator=generator, device="cpu").tolist()
        )
        common = [free.pop()] if self.cache == "shared" else []
        rows = [common + [free.pop() for _ in range(count - len(common))] for count in counts]
        table = self._indices([row + [-1] * (max(counts) + 1 - len(row)) for row in rows])
        caches = {name: self._pool(size, page_size) for name in "kv"}
        for cache in caches.values():
            for pages, length in zip(table.long(), keys, strict=True):
                token = torch.arange(length, device="cpu")
                cache[pages[token // page_size], token % page_size] = self._random(generator, length, KV_HEADS)
        if self.cache == "head-major":
            caches = {name: cache.transpose(1, 2).contiguous() for name, cache in caches.items()}
        return {**caches, "table": table}


@dataclass(frozen=True)
class CacheWriteCase(Case):
    """Tokens scattered over three pages, `skipped` of them with the slot -1."""

    skipped: int = 0

    def build(self, page_size: int, seed: int) -> Inputs:
        generator = torch.Generator().manual_seed(seed)
        slots = torch.randperm(3 * page_size, generator=generator, device="cpu")[:11]
        slots[seed : seed + self.skipped] = -1
        tensors = {name: self._random(generator, len(slots), KV_HEADS) for name in "kv"}
        tensors.update(slots=slots, k_cache=self._pool(3, page_size), v_cache=self._pool(3, page_size))
        strides = self._fused_strides(tensors, "k", "v")
        return Inputs(tensors, lambda specs: CacheWrite(**specs), ("k_cache", "v_cache"), strides)
