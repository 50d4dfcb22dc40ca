"""Fetch a stretch of one sequence's keys or values for the torch implementation."""

import threading

import torch
from torch import Tensor

from infinishim.kernels.attention.lengths import Span

_kept = threading.local()


def _buffer(name: str, like: Tensor, elements: int) -> Tensor:
    """Room for one stretch. A CPU thread keeps its own, as touching fresh pages costs as much as the copy."""
    if not like.is_cpu:
        return like.new_empty(elements)
    size = elements * like.itemsize
    if len(getattr(_kept, name, ())) < size:
        with torch.inference_mode(False):
            setattr(_kept, name, torch.empty(size, dtype=torch.uint8, device="cpu"))
    return getattr(_kept, name)[:size].view(like.dtype)


class Gatherer:
    """Reads one of the two caches."""

    def __init__(self, cache: Tensor, table: Tensor | None) -> None:
        self._cache = cache
        self._table = table

    def read(self, sequence: int, span: Span, tile: range, buffer: str = "first") -> Tensor:
        """Some tokens of a sequence, as (Hk, len(tile), size). They last until the next read into that buffer."""
        cache, start, stop = self._cache, tile.start, tile.stop
        if cache.ndim == 3:
            return cache[span.row + start : span.row + stop].transpose(0, 1)
        if self._table is None:
            return cache[span.row, start:stop].transpose(0, 1)
        _, page_size, heads, size = cache.shape
        first = start // page_size
        pages = self._table[sequence, first : -(-stop // page_size)]
        if len(pages) == 1 and cache.is_cpu:
            tokens = cache[int(pages)].transpose(0, 1)
        else:
            tokens = self._gather(pages, _buffer(buffer, cache, len(pages) * page_size * heads * size))
        return tokens[:, start - first * page_size : stop - first * page_size]

    def write(self, sequence: int, span: Span, tokens: Tensor) -> None:
        """Store `tokens`, which is (Ln, Hk, size), behind a sequence's keys, as far as there is room."""
        tokens = tokens[: span.end - span.cached]
        if self._table is None:
            self._cache[span.row, span.cached : span.end] = tokens
            return
        positions = torch.arange(span.cached, span.end, device=tokens.device)
        page_size = self._cache.shape[1]
        self._cache[self._table[sequence, positions // page_size], positions % page_size] = tokens

    def _gather(self, pages: Tensor, buffer: Tensor) -> Tensor:
        # Always along axis 0: along any other, index_select may first make the whole pool contiguous.
        cache = self._cache
        count, page_size, heads, size = cache.shape
        page_stride, token_stride, head_stride, _ = cache.stride()
        if head_stride > token_stride > 0 and page_stride % head_stride == 0:
            # Head-major: see the pool as one run of (page, head) slabs, each a single block to copy.
            per_page = page_stride // head_stride
            slabs = cache.as_strided(
                ((count - 1) * per_page + heads, page_size, size),
                (head_stride, token_stride, cache.stride(3)),
            )
            wanted = torch.arange(heads, device=pages.device)[:, None] + pages * per_page
            torch.index_select(slabs, 0, wanted.flatten(), out=buffer.view(-1, page_size, size))
            return buffer.view(heads, -1, size)
        torch.index_select(cache, 0, pages, out=buffer.view(-1, page_size, heads, size))
        return buffer.view(-1, heads, size).transpose(0, 1)
