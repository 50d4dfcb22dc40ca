"""Cut a call into the batches that CANN is documented to take. An ordinary call is one batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from infinishim.core.errors import ProviderRefusedError
from infinishim.kernels.attention import Attention
from infinishim.kernels.attention.lengths import Span

MAX_SEQUENCES = 4096
MAX_QUERIES = 65536
MAX_DECODE_KEYS = 262144


class Piece(NamedTuple):
    """Consecutive queries of one sequence, each of which sees a key."""

    sequence: int
    rows: range
    """Of the queries, counted across the whole call."""
    keys: range
    """Rows of packed keys; positions from 0 if the cache is paged."""


@dataclass
class Batch:
    """One call of CANN: pieces that follow each other in q, and in the table or the packed keys."""

    pieces: list[Piece] = field(default_factory=list)
    pages: int = 0
    gathered: bool = False
    """Whether it is one piece that must be read from a clean copy of its pages."""

    @property
    def rows(self) -> slice:
        return slice(self.pieces[0].rows.start, self.pieces[-1].rows.stop)

    @property
    def sequences(self) -> slice:
        return slice(self.pieces[0].sequence, self.pieces[-1].sequence + 1)

    @property
    def keys(self) -> slice:
        return slice(self.pieces[0].keys.start, self.pieces[-1].keys.stop)

    def query_ends(self) -> list[int]:
        return list(accumulate(len(piece.rows) for piece in self.pieces))

    def key_lengths(self) -> list[int]:
        """What CANN wants of a paged cache."""
        return [len(piece.keys) for piece in self.pieces]

    def key_ends(self) -> list[int]:
        """What CANN wants of packed keys."""
        return list(accumulate(len(piece.keys) for piece in self.pieces))


def query_rows(op: Attention, spans: Sequence[Span]) -> list[range]:
    """Each sequence's rows, with batched queries laid end to end."""
    step = op.q.shape[1] if op.cu_q is None else 0
    return [range(at * step + span.queries.start, at * step + span.queries.stop) for at, span in enumerate(spans)]


def count_blind(op: Attention, rows: range, span: Span) -> int:
    """How many of a sequence's first queries see no key. What CANN makes of those is not documented."""
    return max(0, len(rows) - span.end) if op.causal or not span.end else 0


def _pieces(op: Attention, sequence: int, rows: range, span: Span) -> Iterator[Piece]:
    if op.is_decode and span.end > MAX_DECODE_KEYS:
        raise ProviderRefusedError(f"a sequence has {span.end} keys; CANN decodes at most {MAX_DECODE_KEYS}")
    first = span.row if op.table is None else 0
    for start in rows[count_blind(op, rows, span) :: MAX_QUERIES]:
        stop = min(start + MAX_QUERIES, rows.stop)
        later = rows.stop - stop if op.causal else 0
        yield Piece(sequence, range(start, stop), range(first, first + span.end - later))


def _has_room(op: Attention, batch: Batch, piece: Piece, pages: int) -> bool:
    first, last = batch.pieces[0], batch.pieces[-1]
    if op.table is None:
        keys_fit = piece.keys.start == last.keys.stop
    else:
        # CANN counts a shared page once per sequence, and wants the total to fit the pool.
        keys_fit = piece.sequence == last.sequence + 1 and batch.pages + pages <= op.k.shape[0]
    return (
        keys_fit
        and not batch.gathered
        and piece.rows.start == last.rows.stop
        and piece.rows.stop - first.rows.start <= MAX_QUERIES
        and len(batch.pieces) < MAX_SEQUENCES
    )


def cut(op: Attention, rows: Sequence[range], spans: Sequence[Span], tainted: Sequence[int]) -> list[Batch]:
    """Batches that cover every query that sees a key.

    Args:
        tainted: Per sequence, whether its last page holds NaN or infinity.
    """
    batches: list[Batch] = []
    page_size = op.page_size
    for sequence, span in enumerate(spans):
        for piece in _pieces(op, sequence, rows[sequence], span):
            pages = -(-len(piece.keys) // page_size) if page_size else 0
            gathered = bool(
                page_size and (pages > op.k.shape[0] or (tainted[sequence] and len(piece.keys) % page_size))
            )
            if gathered or not batches or not _has_room(op, batches[-1], piece, pages):
                batches.append(Batch(gathered=gathered))
            batches[-1].pieces.append(piece)
            batches[-1].pages += pages
    return batches
