"""Fetch a stretch of one sequence's keys or values for the torch implementation."""

import torch
from torch import Tensor

from .lengths import Span


class Gatherer:
    """Reads one of the two caches. Paged tokens go through one buffer, which the next read overwrites."""

    def __init__(self, cache: Tensor, table: Tensor | None) -> None:
        self._cache = cache
        self._table = table
        self._buffer = cache.new_empty(0)

    def read(self, sequence: int, span: Span, start: int, stop: int) -> Tensor:
        """Tokens `start` to `stop` of a sequence, as (Hk, stop - start, size)."""
        cache = self._cache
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
            elements = len(pages) * page_size * heads * size
            if len(self._buffer) < elements:
                self._buffer = cache.new_empty(elements)
            tokens = self._gather(pages, self._buffer[:elements])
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
