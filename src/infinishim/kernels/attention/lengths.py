"""Read an attention call's lengths and offsets on the host. On an accelerator that is a sync."""

from itertools import pairwise
from typing import NamedTuple

import torch

from infinishim.core.specs import TensorSpec
from infinishim.core.views import Arguments
from infinishim.kernels.attention.problem import AttentionProblem


class Span(NamedTuple):
    """One sequence, with every figure clamped into its tensor."""

    queries: slice
    """Rows of a packed q, or positions in a batched one."""
    row: int
    """The row of a dense cache, or where the sequence starts among packed keys."""
    first: int
    cached: int
    """Where appended keys go."""
    end: int


def read(spec: TensorSpec | None, args: Arguments) -> list[int]:
    """The values of an index vector; none if it was not given."""
    return [] if spec is None else args[spec.position].tolist()


def given_lengths(op: AttentionProblem, args: Arguments) -> list[int]:
    """Each sequence's keys before appending, as the caller gave them."""
    if op.kv_lens is not None:
        return read(op.kv_lens, args)
    if op.cu_k is not None:
        return [end - start for start, end in pairwise(read(op.cu_k, args))]
    return [op.kv_len] * op.batch


def appended(op: AttentionProblem) -> int:
    return 0 if op.k_new is None else op.k_new.shape[1]


def spans(op: AttentionProblem, args: Arguments) -> list[Span]:
    def clamp(value: int, high: int) -> int:
        return max(0, min(value, high))

    if op.cu_q is None:
        queries = [slice(0, op.q.shape[1])] * op.batch
    else:
        offsets = [clamp(offset, op.q.shape[0]) for offset in read(op.cu_q, args)]
        queries = [slice(start, max(start, end)) for start, end in pairwise(offsets)]
    if op.k.ndim == 3:
        rows = [clamp(start, op.capacity) for start in read(op.cu_k, args)[:-1]]
    else:
        rows = [clamp(row, op.k.shape[0] - 1) for row in read(op.batch_idx, args)] or list(range(op.batch))
    padding = read(op.leftpad, args) or [0] * op.batch
    result = []
    for query, row, length, pad in zip(queries, rows, given_lengths(op, args), padding, strict=True):
        room = op.capacity - (row if op.k.ndim == 3 else 0)
        cached = clamp(length, room)
        end = min(cached + appended(op), room)
        result.append(Span(query, row, clamp(pad, end), cached, end))
    return result


def pages_followed(op: AttentionProblem, args: Arguments) -> torch.Tensor:
    """A (B, W) mask, on the CPU, of the table entries that hold keys."""
    page_size = op.k.shape[1]
    ends = torch.tensor([span.end for span in spans(op, args)], dtype=torch.int64, device="cpu")
    return torch.arange(0, op.capacity, page_size or 1, device="cpu") < ends[:, None]
