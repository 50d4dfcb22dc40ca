"""What the Triton attention kernels share: their arguments, and the steps of attention over one tile.

Every form of `AttentionProblem` reaches a kernel as one. A query is at (sequence, token, head), where packed
queries have a sequence stride of 0. A key is at (page, slot, head), where a dense cache has one page per
row and packed keys have a single page. Outer strides are in units of `Q_UNIT` or `KV_UNIT` elements.

No index is trusted. Lengths are clamped to [0, capacity], offsets to their tensor, and page ids and
cache rows to the pool. Scores are in base 2.
"""

import math
from typing import Any

import triton
import triton.language as tl

from infinishim.core.platform import Platform
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.coding import as_loaded, scale_arguments
from infinishim.kernels.launch import last_stride, stride_unit

UNSPECIALIZED = (
    "q_seq", "q_token", "q_head", "out_seq", "out_token", "out_head", "cu_q", "batch", "q_len",
    "lse", "lse_seq", "lse_head", "lse_token",
    "k_page", "k_slot", "k_head", "v_page", "v_slot", "v_head", "table", "table_seq",
    "kv_lens", "cu_k", "batch_idx", "leftpad", "kv_len", "appended", "capacity", "pages",
    "alibi", "alibi_seq", "window_left", "window_right", "sinks", "sinks_step",
    "k_scale", "k_scale_step", "v_scale", "v_scale_step",
)  # fmt: skip
"""The shared arguments that belong in a kernel's `do_not_specialize`."""

LOWEST = tl.constexpr(-1e38)
"""Where a running maximum starts. It is finite, so that a tile with no visible key makes no NaN."""
LOG2_E = tl.constexpr(math.log2(math.e))

_MAX_POSITION = 2**30
"""The most keys in a sequence and the widest window, so that sums of two positions fit 32 bits."""


def query_arguments(op: AttentionProblem) -> dict[str, Any]:
    """The arguments that say where queries are and where results go."""
    q, out, lse = op.q, op.out, op.lse
    unit = stride_unit(q, out)
    q_seq, q_token, q_head = (0, *q.strides)[-4:-1]
    out_seq, out_token, out_head = (0, *out.strides)[-4:-1]
    lse_seq, lse_head, lse_token = (None, None, None) if lse is None else (0, *lse.strides)[-3:]
    return {
        "q": q, "q_seq": q_seq // unit, "q_token": q_token // unit, "q_head": q_head // unit,
        "q_dim": last_stride(q),
        "out": out, "out_seq": out_seq // unit, "out_token": out_token // unit, "out_head": out_head // unit,
        "out_dim": last_stride(out),
        "lse": lse, "lse_seq": lse_seq, "lse_head": lse_head, "lse_token": lse_token,
        "cu_q": op.cu_q, "cu_q_step": last_stride(op.cu_q), "batch": op.batch, "q_len": q.shape[-3],
        "Q_UNIT": unit, "GROUP": op.group,
    }  # fmt: skip


def key_arguments(op: AttentionProblem, platform: Platform) -> dict[str, Any]:
    """The arguments that say where keys and values are, and how many each sequence has."""
    k, v, table = as_loaded(op.k, platform), as_loaded(op.v, platform), op.table
    unit = stride_unit(k, v)
    k_page, k_slot, k_head = (0, *k.strides)[-4:-1]
    v_page, v_slot, v_head = (0, *v.strides)[-4:-1]
    pages = (1, *k.shape)[-4]
    return {
        "k": k, "k_page": k_page // unit, "k_slot": k_slot // unit, "k_head": k_head // unit,
        "k_dim": last_stride(k),
        "v": v, "v_page": v_page // unit, "v_slot": v_slot // unit, "v_head": v_head // unit,
        "v_dim": last_stride(v),
        "table": table, "table_seq": table and table.strides[0], "table_step": last_stride(table),
        "kv_lens": op.kv_lens, "kv_lens_step": last_stride(op.kv_lens),
        "cu_k": op.cu_k, "cu_k_step": last_stride(op.cu_k),
        "batch_idx": op.batch_idx, "batch_idx_step": last_stride(op.batch_idx),
        "leftpad": op.leftpad, "leftpad_step": last_stride(op.leftpad),
        "kv_len": None if op.kv_lens or op.cu_k else min(op.kv_len, _MAX_POSITION),
        "appended": op.k_new and op.k_new.shape[1],
        "capacity": min(op.capacity, _MAX_POSITION) if pages else 0, "pages": pages,
        "KV_UNIT": unit, "PAGE": op.page_size or 0, "PACKED": k.ndim == 3,
        "KV_HEADS": op.kv_heads, "D": op.head_dim, "DV": op.value_dim,
        **scale_arguments(op.k_scale, op.v_scale),
    }  # fmt: skip


def has_steady_slots(op: AttentionProblem) -> bool:
    """Whether slots lie inside pages or rows. If not, their stride follows the batch or the pool's size."""
    return op.k.ndim == 3 or (op.k.strides[1] <= op.k.strides[0] and op.v.strides[1] <= op.v.strides[0])


def slot_arguments(op: AttentionProblem, keys: dict[str, Any]) -> dict[str, Any]:
    """`keys`, with steady slot strides as `K_SLOT` and `V_SLOT` instead. Compiled in, they save registers."""
    if has_steady_slots(op):
        return {**keys, "K_SLOT": keys["k_slot"], "V_SLOT": keys["v_slot"], "k_slot": None, "v_slot": None}
    return {**keys, "K_SLOT": 0, "V_SLOT": 0}


def key_bytes(op: AttentionProblem) -> int:
    """Of one key and its value, for one KV head."""
    return (op.head_dim + op.value_dim) * op.k.itemsize


def score_arguments(op: AttentionProblem) -> dict[str, Any]:
    """The arguments of `modify` and `visible`. Whatever does not apply is None."""
    alibi = op.alibi
    return {
        "scale": float(op.scale), "softcap": float(op.softcap) or None,
        "alibi": alibi, "alibi_seq": alibi and (0, *alibi.strides)[-2], "alibi_step": last_stride(alibi),
        "window_left": None if op.window_left < 0 else min(op.window_left, _MAX_POSITION - 1),
        "window_right": None if op.window_right < 0 else min(op.window_right, _MAX_POSITION - 1),
        "sinks": op.sinks, "sinks_step": op.sinks and op.sinks.strides[0],
        "UPCAST": op.q.dtype == "bfloat16" and op.q.device == "cpu",
    }  # fmt: skip


@triton.jit
def read_index(vector: tl.tensor, step: tl.tensor, at: tl.tensor) -> tl.tensor:
    """`vector[at]` as int64. `at` is a scalar or a block, and in range."""
    return tl.load(vector + at.to(tl.int64) * step).to(tl.int64)


@triton.jit
def clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def query_range(seq: tl.tensor, cu_q: tl.tensor, cu_q_step: tl.tensor, q_len: tl.tensor) -> tuple:
    """The first token and the number of queries of sequence `seq`, which may be a block."""
    if cu_q is None:
        start = seq * 0
        count = start + q_len
    else:
        start = clamp(read_index(cu_q, cu_q_step, seq), 0, q_len).to(tl.int32)
        count = clamp(read_index(cu_q, cu_q_step, seq + 1), start, q_len).to(tl.int32) - start
    return start, count


@triton.jit
def key_range(
    seq: tl.tensor, kv_lens: tl.tensor, kv_lens_step: tl.tensor, cu_k: tl.tensor, cu_k_step: tl.tensor,
    leftpad: tl.tensor, leftpad_step: tl.tensor, kv_len: tl.tensor, appended: tl.tensor, capacity: tl.tensor,
    PACKED: tl.constexpr,
) -> tuple:  # fmt: skip
    """`origin, first, end`: sequence `seq`, which may be a block, has the keys `first <= j < end`.

    Key j is in slot `origin + j` of packed keys; elsewhere origin is 0. Query i stands at `i + end - Lq`.
    """
    origin = seq * 0
    if PACKED:
        origin = clamp(read_index(cu_k, cu_k_step, seq), 0, capacity).to(tl.int32)
    if kv_lens is not None:
        length = read_index(kv_lens, kv_lens_step, seq)
    elif cu_k is not None:
        length = read_index(cu_k, cu_k_step, seq + 1) - read_index(cu_k, cu_k_step, seq)
    else:
        length = seq * 0 + kv_len
    end = clamp(length, 0, capacity - origin).to(tl.int32)
    if appended is not None:
        end = tl.minimum(end + appended, capacity)
    first = seq * 0
    if leftpad is not None:
        first = clamp(read_index(leftpad, leftpad_step, seq), 0, end).to(tl.int32)
    return origin, first, end


@triton.jit
def cache_row(seq: tl.tensor, batch_idx: tl.tensor, batch_idx_step: tl.tensor, pages: tl.tensor) -> tl.tensor:
    """The one page that holds all keys of sequence `seq` when there is no table, as int64."""
    row = seq.to(tl.int64)
    if batch_idx is not None:
        row = read_index(batch_idx, batch_idx_step, seq)
    return clamp(row, 0, pages - 1)


@triton.jit
def page_of(
    table_row: tl.tensor, table_step: tl.tensor, key: tl.tensor, wanted: tl.tensor, pages: tl.tensor,
    PAGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The page of `key`, a scalar or a block, as int64. The table is read only where `wanted`."""
    page = tl.load(table_row + (key // PAGE).to(tl.int64) * table_step, mask=wanted, other=0)
    return clamp(page.to(tl.int64), 0, pages - 1)


@triton.jit
def load_rows(
    rows: tl.tensor, wanted: tl.tensor, step: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`WIDTH` columns from `START` behind each pointer of `rows`; zeros past `SIZE` or if not `wanted`."""
    columns = START + tl.arange(0, WIDTH)
    mask = wanted[:, None]
    if START + WIDTH > SIZE:
        mask = mask & (columns < SIZE)[None, :]
    return tl.load(rows[:, None] + columns[None, :].to(tl.int64) * step, mask=mask, other=0.0)


@triton.jit
def store_rows(rows: tl.tensor, wanted: tl.tensor, step: tl.tensor, tile: tl.tensor, SIZE: tl.constexpr) -> None:
    """Write the first `SIZE` columns of `tile` behind each pointer of `rows` that is `wanted`."""
    columns = tl.arange(0, tile.shape[1])
    mask = wanted[:, None] & (columns < SIZE)[None, :]
    tl.store(rows[:, None] + columns[None, :].to(tl.int64) * step, tile.to(rows.dtype.element_ty), mask=mask)


@triton.jit
def product(left: tl.tensor, right: tl.tensor, acc: tl.tensor, UPCAST: tl.constexpr) -> tl.tensor:
    """`acc + left @ right`, with float32 at full precision. The interpreter cannot multiply bfloat16."""
    if UPCAST or right.dtype == tl.float32:
        acc = tl.dot(left.to(tl.float32), right.to(tl.float32), acc, input_precision="ieee")
    else:
        acc = tl.dot(left.to(right.dtype), right, acc)
    return acc


@triton.jit
def modify(products: tl.tensor, ahead: tl.tensor, scale: tl.tensor, softcap: tl.tensor, slopes: tl.tensor) -> tl.tensor:
    """Base-2 scores from q.k. `ahead` is key minus query position; `slopes` broadcasts to it, or is None."""
    if softcap is None:
        scores = products * (scale * LOG2_E)
    else:
        scores = _tanh(products * (scale / softcap)) * (softcap * LOG2_E)
    if slopes is not None:
        scores -= slopes * LOG2_E * tl.abs(ahead).to(tl.float32)
    return scores


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the exponential form cancels, and a large soft cap would magnify that: use the series there."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    magnitude = (1 - decay) / (1 + decay)
    return tl.where(square < 0.0625, series, tl.where(x < 0, -magnitude, magnitude))


@triton.jit
def visible(held: tl.tensor, ahead: tl.tensor, window_left: tl.tensor, window_right: tl.tensor) -> tl.tensor:
    """Narrow `held`, which says which keys exist, to each query's window."""
    if window_left is not None:
        held = held & (ahead >= -window_left)
    if window_right is not None:
        held = held & (ahead <= window_right)
    return held


@triton.jit
def softmax_step(scores: tl.tensor, factor: tl.tensor, top: tl.tensor, total: tl.tensor) -> tuple:
    """A tile's weights, the factor for earlier sums, and each row's new largest score and sum of weights.

    The scores are still to be multiplied by `factor`, which is positive; that then costs no instruction.
    A `total` shaped like the tile keeps a sum per column, which spares warps that share a row an exchange.
    """
    new_top = tl.maximum(top, tl.max(scores, 1) * factor)
    weights = tl.exp2(scores * factor - new_top[:, None])
    decay = tl.exp2(top - new_top)
    total = total * decay[:, None] + weights if len(total.shape) == 2 else total * decay + tl.sum(weights, 1)
    return weights, decay[:, None], new_top, total


@triton.jit
def sinks_of(sinks: tl.tensor, sinks_step: tl.tensor, heads: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The base-2 sink of each of `heads`. Only one piece of a split row wants it."""
    return tl.load(sinks + heads.to(tl.int64) * sinks_step, mask=wanted, other=float("-inf")) * LOG2_E


@triton.jit
def softmax_end(acc: tl.tensor, top: tl.tensor, total: tl.tensor, sink: tl.tensor) -> tuple:
    """The output rows and their natural log-sum-exp: zeros and +inf for a row with neither a key nor a sink."""
    if sink is not None:
        higher = tl.maximum(top, sink)
        decay = tl.exp2(top - higher)
        acc, top, total = acc * decay[:, None], higher, total * decay + tl.exp2(sink - higher)
    blind = total == 0
    total = tl.where(blind, 1.0, total)
    return acc * (1 / total)[:, None], tl.where(blind, float("inf"), (top + tl.log2(total)) / LOG2_E)
