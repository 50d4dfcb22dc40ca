"""The one description that every attention entry point is reduced to."""

from dataclasses import dataclass

from infinishim.core.options import always, option
from infinishim.core.specs import TensorSpec


@dataclass
class AttentionProblem:
    """Attention of B sequences, with H query heads on Hk KV heads, key size D and value size Dv.

    Queries come in one of two forms, and `out` and `lse` follow them:

    - batched: q (B, Lq, H, D), out (B, Lq, H, Dv), lse (B, H, Lq);
    - packed, with `cu_q`: q (T, H, D), out (T, H, Dv), lse (H, T). Rows outside the offsets are not written.

    Keys and values come in one of three:

    - paged, with `table` (B, W): (N, P, Hk, D). Key j is at `[table[b, j // P], j % P]`;
    - dense, with batched queries: (Bc, L, Hk, D). Sequence b is row `batch_idx[b]`, or b;
    - packed, with packed queries and `cu_k`: (Tk, Hk, D). Sequence b starts at `cu_k[b]`.

    A sequence has `kv_lens[b]` keys, else `cu_k[b + 1] - cu_k[b]`, else `kv_len`; then the appended ones;
    and never more than `capacity`. Of those, the first `leftpad[b]` are dropped, which leaves Lk.
    Query i of Lq stands at `p = i + Lk - Lq` and sees key j if `p - window_left <= j <= p + window_right`.
    Its score is `scale * q.k`, then soft-capped, then less `alibi * |p - j|`. A query that sees no key
    gives zeros and an lse of +inf. Slots and table entries that hold no key may hold anything, NaN too.

    Index tensors are int32, int64 or uint32, each its own. All strides are free.
    """

    q: TensorSpec
    k: TensorSpec
    v: TensorSpec
    out: TensorSpec
    scale: float
    table: TensorSpec | None = always(None)
    kv_lens: TensorSpec | None = always(None)
    cu_q: TensorSpec | None = always(None)
    cu_k: TensorSpec | None = always(None)
    kv_len: int = always(0)
    window_left: int = option(-1, "a sliding window")
    """-1 is unbounded."""
    window_right: int = option(-1, "a causal mask or a window")
    """-1 is unbounded and 0 is causal."""
    softcap: float = 0.0
    alibi: TensorSpec | None = option(None, "ALiBi slopes", "alibi")
    """float32 slopes, (H,) or (B, H)."""
    lse: TensorSpec | None = None
    """float32; receives the natural log-sum-exp of each query's scores."""
    batch_idx: TensorSpec | None = None
    leftpad: TensorSpec | None = None
    k_new: TensorSpec | None = None
    """(B, Ln, Hk, D), with batched queries; written to the cache behind each sequence's keys first."""
    v_new: TensorSpec | None = always(None)
    cos: TensorSpec | None = None
    """(M, r / 2), with `k_new`. New key t turns by position `length + t`, where length is that before
    appending. So does query t if a window or causality applies; otherwise queries turn by `length`."""
    sin: TensorSpec | None = always(None)
    interleaved: bool = always(True)
    """Whether rotary pairs are (2i, 2i + 1) rather than (i, i + r / 2)."""
    max_q: int | None = always(None)
    """The caller's bound on a packed sequence's queries. A hint: our kernels are right without it."""
    max_k: int | None = always(None)
    """The caller's bound on a sequence's keys; a hint too."""
    num_splits: int = always(0)
    """A hint; 0 leaves the choice to the implementation."""
    clamps_lengths: bool = always(False)
    """Whether the caller's contract defines lengths outside [0, capacity], so that they are no error."""
    sinks: TensorSpec | None = option(None, "attention sinks")
    """float32 (H,): one more score for each query of a head. It has no value, and counts in `lse`."""
    k_scale: TensorSpec | None = option(None, "an 8-bit cache", "dtype")
    """float32 (Hk,), with k and v of 8 bits: they stand for their contents times their head's scale."""
    v_scale: TensorSpec | None = always(None)
    batch_invariant: bool = option(False, "batch_invariant=True")
    """Whether a sequence's result must have the same bits whatever else is in the batch."""
    any_head_sizes: bool = always(False)
    """Whether the caller's contract has heads of any size, and values of another size than keys."""

    @property
    def batch(self) -> int:
        return self.q.shape[0] if self.cu_q is None else self.cu_q.shape[0] - 1

    @property
    def query_tokens(self) -> int:
        return self.q.shape[0] * (self.q.shape[1] if self.cu_q is None else 1)

    @property
    def most_queries(self) -> int:
        """Of one sequence, unless some are empty or the hint is wrong. Only speed may depend on it."""
        if self.cu_q is None:
            return self.q.shape[1]
        longest = max(1, self.query_tokens - self.batch + 1)
        return max(1, min(longest, self.max_q or longest))

    @property
    def heads(self) -> int:
        return self.q.shape[-2]

    @property
    def kv_heads(self) -> int:
        return self.k.shape[-2]

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.q.shape[-2] // self.k.shape[-2]

    @property
    def head_dim(self) -> int:
        return self.q.shape[-1]

    @property
    def value_dim(self) -> int:
        return self.v.shape[-1]

    @property
    def page_size(self) -> int | None:
        return None if self.table is None else self.k.shape[1]

    @property
    def capacity(self) -> int:
        """The most keys that one sequence can have."""
        if self.table is not None:
            return self.table.shape[1] * self.k.shape[1]
        return self.k.shape[-3]

    @property
    def causal(self) -> bool:
        return self.window_right == 0

    @property
    def is_decode(self) -> bool:
        """Whether the shapes alone say that each sequence has one query."""
        return self.cu_q is None and self.q.shape[1] == 1

    @property
    def data(self) -> tuple[TensorSpec, ...]:
        """The tensors that have the model's dtype, but for a cache of 8 bits."""
        optional = (self.k_new, self.v_new, self.cos, self.sin)
        return (self.q, self.k, self.v, self.out, *filter(None, optional))

    @property
    def tensors(self) -> list[TensorSpec]:
        return [value for value in vars(self).values() if isinstance(value, TensorSpec)]

    @property
    def indices(self) -> tuple[TensorSpec, ...]:
        specs = (self.table, self.kv_lens, self.cu_q, self.cu_k, self.batch_idx, self.leftpad)
        return tuple(filter(None, specs))
