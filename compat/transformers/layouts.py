"""Which keys each query sees, in the terms of the canonical functions. A layout travels in place of a mask."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from infinishim.canonical import flash_attn_varlen_func, flash_attn_with_kvcache
from infinishim.core.errors import InvalidCallError

Window = tuple[int, int]
FULL: Window = (-1, -1)
CAUSAL: Window = (-1, 0)

_NOT_A_TENSOR = 'which is no tensor under attn_implementation="infinishim"; use "eager" for this model'


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, int, int, int]
    """That of the mask that it stands for: (batch, 1, queries, keys)."""
    window: Window
    ndim: ClassVar[int] = 4

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """q, k, v and the result are (batch, tokens, heads, size)."""
        raise NotImplementedError

    def to(self, device: torch.device | str, **options: Any) -> "Layout":
        """A model that spans devices moves each layer's mask to that layer."""
        tensors: dict[str, Any] = {name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **tensors)

    def contiguous(self) -> "Layout":
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the model asks its mask for {name!r}, {_NOT_A_TENSOR}")

    def __getitem__(self, index: object) -> NoReturn:
        raise InvalidCallError(f"the model computes with its mask, {_NOT_A_TENSOR}")

    __add__ = __radd__ = __mul__ = __rmul__ = __rsub__ = __getitem__


@dataclass(frozen=True)
class Rows(Layout):
    """Row b has keys `starts[b]` to `ends[b]`, or all, and its queries are the last of them. Nothing is copied."""

    starts: Tensor | None = None
    ends: Tensor | None = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        return flash_attn_with_kvcache(
            q, k, v, cache_seqlens=self.ends, cache_leftpad=self.starts, window_size=self.window, **options
        )


@dataclass(frozen=True)
class Packed(Layout):
    """The rows, end to end, hold sequences at these offsets. With a table, those list their keys one by one."""

    cu_q: Tensor
    cu_k: Tensor
    max_q: int
    max_k: int
    table: Tensor | None = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        k, v = k.flatten(0, 1), v.flatten(0, 1)
        if self.table is not None:
            k, v = k[:, None], v[:, None]
        out = flash_attn_varlen_func(
            q.flatten(0, 1), k, v, self.cu_q, self.cu_k, self.max_q, self.max_k, window_size=self.window,
            block_table=self.table, **options,
        )  # fmt: skip
        return out.unflatten(0, q.shape[:2])

    @torch.compiler.disable
    def keeps_apart(self, cu_q: Tensor, cu_k: Tensor) -> bool:
        """Whether each query sees only keys of its own sequence, among sequences at these other offsets."""
        if self.table is None:
            return False
        last_keys = self.table[range(len(self.table)), self.cu_k.diff() - 1]
        queries, keys = torch.stack([self.cu_q[:-1], self.cu_q[1:] - 1]), torch.stack([self.table[:, 0], last_keys])
        owners = torch.cat([torch.bucketize(queries, cu_q, right=True), torch.bucketize(keys, cu_k, right=True)])
        return bool((owners == owners[0]).all())


def _offsets(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))


def layout_of_mask(visible: Tensor) -> Packed:
    """Any boolean mask, (batch, queries, keys), as sequences over pages of one key.

    Neighbouring queries share a sequence while each sees one later key than the one before, or else while all
    see the same keys: whichever makes fewer. At worst every query is a sequence.
    """
    batch, queries, keys = visible.shape
    counts = visible.sum(-1, dtype=torch.int32)
    changes = (visible[:, 1:] != visible[:, :-1]).sum(-1, dtype=torch.int32)
    last_key = keys - visible.flip(-1).view(torch.uint8).argmax(-1)
    later = (last_key.diff() > 0) | (counts[:, :-1] == 0)
    growing = (changes == 1) & (counts.diff() == 1) & later
    continues, window = (growing, CAUSAL) if growing.sum() >= (changes == 0).sum() else (changes == 0, FULL)

    is_last = torch.nn.functional.pad(~continues, (0, 1), value=True)
    rows, last_queries = is_last.nonzero(as_tuple=True)
    lengths = counts[rows, last_queries]
    sequences, seen = visible[rows, last_queries].nonzero(as_tuple=True)
    cu_q = torch.nn.functional.pad(rows * queries + last_queries + 1, (1, 0)).int()
    cu_k, max_k = _offsets(lengths), max(1, int(lengths.max()))
    table = cu_q.new_zeros(len(rows), max_k)
    columns = torch.arange(len(seen), device=seen.device) - cu_k[sequences]
    table[sequences, columns] = (rows[sequences] * keys + seen).int()
    return Packed((batch, 1, queries, keys), window, cu_q, cu_k, int(cu_q.diff().max()), max_k, table)
