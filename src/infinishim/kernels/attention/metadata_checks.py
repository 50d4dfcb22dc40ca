"""What every attention contract demands, once its own shapes are matched."""

import math

from infinishim.core.errors import InvalidCallError
from infinishim.core.expect import (
    INDEX_DTYPES,
    MODEL_DTYPES,
    Sizes,
    expect,
    expect_dtype,
    expect_one_dtype,
    expect_writable,
)
from infinishim.core.specs import TensorSpec
from infinishim.kernels.attention.operation import Attention


def match_slopes(sizes: Sizes, slopes: TensorSpec | None) -> None:
    sizes.match(slopes, "batch heads" if slopes is not None and slopes.ndim > 1 else "heads")


def match_varlen(
    sizes: Sizes,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    cu_q: TensorSpec,
    cu_k: TensorSpec,
    table: TensorSpec | None,
    out: TensorSpec,
) -> None:
    """Packed queries over token-major pages, or over packed keys if there is no table."""
    tokens = "key_tokens" if table is None else "blocks block_size"
    sizes.match(q, "tokens heads head_dim")
    sizes.match(k, f"{tokens} kv_heads head_dim")
    sizes.match(v, f"{tokens} kv_heads value_dim")
    sizes.match(cu_q, "batch+1")
    sizes.match(cu_k, "batch+1")
    sizes.match(table, "batch table_width")
    sizes.match(out, "tokens heads value_dim")


def validated(op: Attention) -> Attention:
    caches = (op.k, op.v) if op.k_scale else ()
    expect_one_dtype(MODEL_DTYPES, *(spec for spec in op.data if spec not in caches))
    expect_dtype(INDEX_DTYPES, *op.indices)
    expect_dtype(("float32",), op.alibi, op.lse, op.sinks)
    if not op.kv_heads or op.heads % op.kv_heads:
        raise InvalidCallError(
            f"{op.q.name} has {op.heads} heads; needs a multiple of the {op.kv_heads} KV heads of {op.k.name}"
        )
    expect(op.head_dim > 0, f"the head size of {op.q.name}", op.head_dim, "at least 1")
    expect(math.isfinite(op.scale), "the softmax scale", op.scale, "a finite number")
    for name, bound in (("max_seqlen_q", op.max_q), ("max_seqlen_k", op.max_k)):
        expect(bound is None or bound >= 0, name, bound, "at least 0")
    expect_writable(op.out, op.lse)
    if op.k_new is not None:
        expect_writable(op.k, op.v)
    return op
