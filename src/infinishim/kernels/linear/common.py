"""What the Triton kernels of linear attention share: their arguments, and finding a request's tokens and slots.

A kernel works on spans. Without offsets, a span is a row. With them, the spans are the tokens before the first
request, then the requests, then the tokens after the last; the outer two are skipped like a request with a bad
slot, which gives them zeros. No index is trusted: offsets are clamped to the row.

A span is cut into tiles from its own start, and has at least one. With offsets, span s numbers its tiles from
`start // TILE + s`. That leaves room for all of them, so a grid can be sized without reading a length.
"""

from typing import Any

import triton
import triton.language as tl

from infinishim.core.specs import TensorSpec
from infinishim.kernels.launch import last_stride
from infinishim.kernels.linear.problem import NORM_EPSILON, DeltaProblem, Requests

UNSPECIALIZED = ("offsets", "reads", "writes", "count", "tokens", "slots")
"""The arguments from `request_arguments` that belong in a kernel's `do_not_specialize`."""
GATES_UNSPECIALIZED = ("g", "g_row", "g_token", "g_head", "beta", "beta_row", "beta_token", "beta_head")

_EPSILON = tl.constexpr(NORM_EPSILON)


def strided(name: str, spec: TensorSpec, axes: str) -> dict[str, Any]:
    """A tensor and its strides, as the arguments `name` and `name_axis`. An axis of size 1 gets stride 0."""
    steps = zip(axes.split(), spec.shape, spec.strides, strict=True)
    return {name: spec} | {f"{name}_{axis}": stride * (size > 1) for axis, size, stride in steps}


def request_arguments(requests: Requests) -> dict[str, Any]:
    arguments: dict[str, Any] = {"count": requests.count, "tokens": requests.tokens, "slots": requests.slots}
    for name, spec in (("offsets", requests.offsets), ("reads", requests.reads), ("writes", requests.writes)):
        arguments |= {name: spec, f"{name}_step": last_stride(spec)}
    return arguments


def key_arguments(op: DeltaProblem) -> dict[str, Any]:
    """q and k, and their sizes."""
    sizes = {"HEADS": op.heads, "GROUP": op.group, "K": op.key_dim}
    return strided("q", op.q, "row token head dim") | strided("k", op.k, "row token head dim") | sizes


def gate_arguments(op: DeltaProblem) -> dict[str, Any]:
    """g and beta, and how q and k are scaled."""
    scaling = {"SCALE": op.key_dim**-0.5, "NORMALISE": op.normalise}
    return strided("g", op.g, "row token head") | strided("beta", op.beta, "row token head") | scaling


def value_arguments(op: DeltaProblem) -> dict[str, Any]:
    """v, the output and the pool."""
    values = strided("v", op.v, "row token head dim") | strided("out", op.out, "row token head dim")
    return values | strided("state", op.requests.state, "slot head value key") | {"V": op.value_dim}


def span_count(requests: Requests) -> int:
    return requests.count if requests.offsets is None else requests.count + 2


def tile_count(requests: Requests, tile: int) -> int:
    if requests.offsets is None:
        return requests.rows * max(1, -(-requests.tokens // tile))
    return requests.tokens // tile + span_count(requests)


@triton.jit
def _span_start(
    span: tl.tensor, offsets: tl.tensor, offsets_step: tl.tensor, count: tl.tensor, tokens: tl.tensor
) -> tl.tensor:
    offset = tl.load(offsets + (span - 1).to(tl.int64) * offsets_step, mask=(span > 0) & (span <= count + 1), other=0)
    return tl.where(span > count + 1, tokens, tl.minimum(tl.maximum(offset, 0), tokens)).to(tl.int32)


@triton.jit
def first_tile(
    span: tl.tensor, start: tl.tensor, offsets: tl.tensor, tokens: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    if offsets is None:  # noqa: SIM108
        first = span * tl.maximum(tl.cdiv(tokens, TILE), 1)
    else:
        first = start // TILE + span
    return first


@triton.jit
def span_of(
    tile: tl.tensor, offsets: tl.tensor, offsets_step: tl.tensor, count: tl.tensor, tokens: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The span that a tile is numbered under. The tile may lie past the span's end."""
    if offsets is None:
        span = tile // tl.maximum(tl.cdiv(tokens, TILE), 1)
    else:
        span, beyond = tile * 0, count + 2
        while beyond - span > 1:
            middle = (span + beyond) // 2
            reached = _span_start(middle, offsets, offsets_step, count, tokens) // TILE + middle <= tile
            span, beyond = tl.where(reached, middle, span), tl.where(reached, beyond, middle)
    return span


@triton.jit
def open_span(
    span: tl.tensor, offsets: tl.tensor, offsets_step: tl.tensor, reads: tl.tensor, reads_step: tl.tensor,
    writes: tl.tensor, writes_step: tl.tensor, count: tl.tensor, tokens: tl.tensor, slots: tl.tensor,
) -> tuple:  # fmt: skip
    """A span's row, first token and length, its two slots, and whether it is served rather than skipped."""
    if offsets is None:
        request = span.to(tl.int64)
        row, start, length = request, span * 0, tokens
    else:
        request = span.to(tl.int64) - 1
        row, start = request * 0, _span_start(span, offsets, offsets_step, count, tokens)
        length = tl.maximum(_span_start(span + 1, offsets, offsets_step, count, tokens) - start, 0)
    is_request = (request >= 0) & (request < count)
    read, write = request, request
    if reads is not None:
        read = tl.load(reads + request * reads_step, mask=is_request, other=0).to(tl.int64)
        write = read
    if writes is not None:
        write = tl.load(writes + request * writes_step, mask=is_request, other=0).to(tl.int64)
    served = is_request & (read >= 0) & (read < slots) & (write >= 0) & (write < slots)
    return row, start, length, read, write, served


@triton.jit
def inverse_norms(x: tl.tensor) -> tl.tensor:
    """What scales each row of a matrix to unit length."""
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, 1) + _EPSILON)
