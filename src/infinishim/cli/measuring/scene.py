"""A workload's tensors, and the legacy call on them."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from infinishim.cli.measuring.workloads import Workload
from infinishim.dispatch.comparing.verdict import TOLERANCES, relative_error
from infinishim.routing.operators.attention import PAGED_ATTENTION, PAGED_ATTENTION_PREFILL

_BEYOND_CACHES = 256 * 2**20
_MOST_TABLES = 64


class Scene:
    """Random tensors with shuffled pages. Each of `tables` names other pages, so that a walk through them all
    reads from memory and not from a cache.

    Args:
        table_width: Pad the tables with -1 to at least this width; -1 for as wide as the pool.
    """

    def __init__(self, workload: Workload, device: str, table_width: int = 0) -> None:
        def randn(*shape: int) -> torch.Tensor:
            return torch.randn(shape, dtype=getattr(torch, workload.dtype), device=device)

        def indices(values: Any) -> torch.Tensor:
            return torch.as_tensor(values).to(device, getattr(torch, workload.index_dtype))

        def pool(size: int) -> torch.Tensor:
            if workload.token_major:
                return randn(pages, workload.page_size, workload.kv_heads, size).transpose(1, 2)
            return randn(pages, workload.kv_heads, workload.page_size, size)

        self.workload = workload
        counts = torch.tensor([-(-length // workload.page_size) for length in workload.kv_lens])
        sets = 1 if device == "cpu" else max(2, min(_MOST_TABLES, -(-_BEYOND_CACHES // workload.kv_bytes)))
        pages = sets * int(counts.sum())
        self.k_cache, self.v_cache = pool(workload.head_dim), pool(workload.value_size)
        used = torch.arange(pages if table_width < 0 else max(table_width, int(counts.max()))) < counts[:, None]
        self.tables = [
            indices(torch.full(used.shape, -1).masked_scatter_(used, ids)) for ids in torch.randperm(pages).chunk(sets)
        ]
        self.lens = indices(workload.kv_lens)
        self.cu_q = indices([0, *itertools.accumulate(workload.q_lens)])
        self.q = randn(sum(workload.q_lens), workload.heads, workload.head_dim)
        self.out = randn(*self.q.shape[:2], workload.value_size)
        self.scale = workload.head_dim**-0.5
        self.route = PAGED_ATTENTION if workload.op == "decode" else PAGED_ATTENTION_PREFILL
        self._expected: torch.Tensor | None = None

    def arguments(self, table: torch.Tensor) -> tuple[Any, ...]:
        """Those of `paged_attention_infinilm` or `paged_attention_prefill_infinilm`."""
        offsets = () if self.workload.op == "decode" else (self.cu_q,)
        return self.q, self.k_cache, self.v_cache, table, self.lens, *offsets, None, self.scale, self.out

    def calls(self, operator: Callable[..., None]) -> list[Callable[[], None]]:
        """The call of that legacy function on each table."""
        return [functools.partial(operator, *self.arguments(table)) for table in self.tables]

    def error_of(self, call: Callable[[], Any]) -> float:
        """How far a call on the first table is from the reference. It fills `out`, or returns its result."""
        if self._expected is None:
            args = (*self.arguments(self.tables[0])[:-1], torch.empty_like(self.out))
            described, operation = self.route.operator.describe(args)
            reference = operation.prepare_reference(described.platform)
            assert reference is not None
            reference(args)
            self._expected = args[-1]
        self.out.fill_(torch.nan)
        result = call()
        return relative_error(self.out if result is None else result.view_as(self.out), self._expected)

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.workload.dtype]
