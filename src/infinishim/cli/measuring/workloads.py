"""The attention calls to measure: from a workloads file, or from the shapes in a ledger."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from infinishim.kernels.attention import Attention
from infinishim.routing.explaining import operation_of
from infinishim.routing.ledger.records import Record

BUILT_IN = Path(__file__).with_name("workloads.jsonl")

ASSUMED_KEYS = 2048
"""A ledger holds no lengths, so its sequences get this many keys, or as many as their table can hold."""


@dataclass(frozen=True)
class Workload:
    name: str
    op: str
    """decode or prefill."""
    heads: int
    kv_heads: int
    head_dim: int
    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    value_dim: int | None = None
    page_size: int = 256
    dtype: str = "bfloat16"
    index_dtype: str = "int32"
    token_major: bool = False

    def __post_init__(self) -> None:
        sizes = (self.heads, self.kv_heads, self.head_dim, self.value_size, self.page_size, *self.q_lens, *self.kv_lens)
        if not all(type(size) is int and size > 0 for size in sizes):
            raise ValueError("a size or length is not a positive integer")
        if not self.q_lens or len(self.q_lens) != len(self.kv_lens) or self.heads % self.kv_heads:
            raise ValueError("q_lens and kv_lens must be equally long, and kv_heads must divide heads")
        if self.op != "prefill" and (self.op != "decode" or max(self.q_lens) > 1):
            raise ValueError(f"op is {self.op!r}; needs prefill, or decode with one query per sequence")
        if self.dtype not in ("float16", "bfloat16", "float32") or self.index_dtype not in ("int32", "int64"):
            raise ValueError("dtype needs to be float16, bfloat16 or float32, and index_dtype int32 or int64")

    @property
    def value_size(self) -> int:
        return self.value_dim or self.head_dim

    @property
    def kv_bytes(self) -> int:
        """What one call must read of the caches."""
        itemsize = 4 if self.dtype == "float32" else 2
        return sum(self.kv_lens) * self.kv_heads * (self.head_dim + self.value_size) * itemsize

    @property
    def flops(self) -> int:
        pairs = sum(q * k - q * (q - 1) // 2 for q, k in zip(self.q_lens, self.kv_lens, strict=True))
        return 2 * pairs * self.heads * (self.head_dim + self.value_size)


def read_workloads(path: Path = BUILT_IN) -> list[Workload]:
    """One JSON object per line, with the fields of `Workload`."""
    data = path.read_bytes()
    workloads = []
    for number, line in enumerate(data.decode(json.detect_encoding(data)).splitlines(), 1):
        if line.strip():
            try:
                row = json.loads(line)
                workloads.append(Workload(**{**row, "q_lens": tuple(row["q_lens"]), "kv_lens": tuple(row["kv_lens"])}))
            except (ValueError, TypeError, KeyError) as error:
                raise ValueError(f"{path}:{number} is not a workload: {error}") from None
    return workloads


def _like(op: Attention) -> Workload:
    queries, spare = divmod(op.query_tokens, op.batch)
    q_lens = tuple(filter(None, (queries + (sequence < spare) for sequence in range(op.batch))))
    kv_lens = tuple(max(length, min(op.max_k or ASSUMED_KEYS, op.capacity)) for length in q_lens)
    kind = "decode" if op.is_decode else "prefill"
    name = f"{kind}-{len(q_lens)}x{q_lens[0]}-h{op.heads}.{op.kv_heads}x{op.head_dim}-p{op.page_size}-{op.q.dtype}"
    return Workload(
        name, kind, op.heads, op.kv_heads, op.head_dim, q_lens, kv_lens, op.value_dim, op.k.shape[1], op.q.dtype,
        token_major=op.k.strides[1] > op.k.strides[2],
    )  # fmt: skip


def ledger_workloads(records: Iterable[Record]) -> list[Workload]:
    """The distinct paged attention shapes of a ledger, most called first, with int32 indices."""
    calls: dict[Workload, int] = {}
    for record in records:
        op = operation_of(record.call)
        if isinstance(op, Attention) and op.table is not None and not op.prepare_trivial():
            workload = _like(op)
            calls[workload] = calls.get(workload, 0) + record.figures.calls
    return sorted(calls, key=lambda workload: -calls[workload])
