"""What FlashAttention 3 and 4 share: one forward function, called by keyword, that takes per-sequence lengths."""

from collections.abc import Callable, Iterator
from typing import Any

from infinishim.canonical.limits import dense_rows, head_size_remedy, int32_indices
from infinishim.canonical.providers.key_counts import key_counts
from infinishim.canonical.providers.rules import aligned, half_precision, head_dim_multiple, positive_scale, runs_on
from infinishim.core.platform import Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import Arguments, viewer
from infinishim.kernels.attention import Attention


def _table_reach(op: Attention, platform: Platform) -> Iterator[Reason]:
    if op.capacity >= 2**31:
        yield Reason("table-width", f"a sequence may hold {op.capacity} keys; needs under 2**31", "narrow the table")


SHARED_RULES = (
    runs_on("nvidia", (8, 0)),
    half_precision,
    int32_indices,
    dense_rows,
    head_dim_multiple(8),
    aligned,
    positive_scale,
    _table_reach,
)
SHARED_OPTIONS = ("window_left", "window_right", "softcap")


def head_sizes_refused(op: Attention, needed: str) -> Reason:
    code = "head-dim" if op.head_dim == op.value_dim else "value-dim"
    message = f"key and value sizes are {op.head_dim} and {op.value_dim}; needs {needed}"
    return Reason(code, message, head_size_remedy(op, "keep this call on legacy, or choose another provider"))


def forward_call(op: Attention, forward: Callable[..., Any], **options: Any) -> Callable[[Arguments], Any]:
    """A runner that passes `forward` the call's tensors and bounds, and then `options`."""
    k, v = op.k, op.v
    if op.table is None and op.cu_q is None:
        k, v = k.head(op.batch), v.head(op.batch)
    # Key offsets mean packed keys to these kernels, so a paged call must go without.
    tensors = viewer(op.q, k, v, op.out, op.cu_q, None if op.table else op.cu_k, op.table)
    counts = key_counts(op)
    if op.cu_q is not None:
        options["max_seqlen_q"] = min(op.max_q or op.query_tokens, op.query_tokens)
        options["max_seqlen_k"] = min(op.max_k or op.capacity, op.capacity)

    def run(args: Arguments) -> None:
        q, k, v, out, cu_q, cu_k, table = tensors(args)
        forward(
            q, k, v, out=out, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, seqused_k=counts(args), page_table=table,
            softmax_scale=op.scale, softcap=op.softcap, **options,
        )  # fmt: skip

    return run
