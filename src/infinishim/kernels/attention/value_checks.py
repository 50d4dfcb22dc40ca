"""Checks on the values of an attention call's lengths, offsets and page ids."""

from itertools import pairwise

from infinishim.core.errors import InvalidCallError
from infinishim.core.specs import TensorSpec
from infinishim.core.views import Arguments, Runner
from infinishim.kernels.attention.lengths import appended, given_lengths, pages_followed, read, spans
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.quantised import check_scales


def _wrong(sequence: int, what: str, seen: int, needed: str) -> InvalidCallError:
    return InvalidCallError(f"sequence {sequence}: {what} is {seen}; needs {needed}")


def _check_offsets(spec: TensorSpec, args: Arguments, rows_of: TensorSpec | None) -> None:
    offsets = read(spec, args)
    if offsets[0] < 0:
        raise _wrong(0, f"{spec.name}[0]", offsets[0], "at least 0")
    for sequence, (start, end) in enumerate(pairwise(offsets)):
        what = f"{spec.name}[{sequence + 1}]"
        if end < start:
            raise _wrong(sequence, what, end, f"at least the {start} before it")
        if rows_of is not None and end > rows_of.shape[0]:
            raise _wrong(sequence, what, end, f"at most the {rows_of.shape[0]} rows of {rows_of.name}")


def _check_range(spec: TensorSpec | None, args: Arguments, limit: int, meaning: str) -> None:
    for sequence, value in enumerate(read(spec, args)):
        if spec is not None and not 0 <= value <= limit:
            raise _wrong(sequence, f"{spec.name}[{sequence}]", value, f"0 to {limit}, {meaning}")


def _check_lengths(op: AttentionProblem, args: Arguments) -> None:
    source = op.kv_lens or op.cu_k
    what = "the length" + (f" in {source.name}" if source else "")
    holder = (op.table or op.k).name
    starts = read(op.cu_k, args) if op.k.ndim == 3 else [0] * op.batch
    for sequence, length in enumerate(given_lengths(op, args)):
        room = op.capacity - starts[sequence] - appended(op)
        if not 0 <= length <= room:
            beside = f" beside {appended(op)} new keys" if appended(op) else ""
            raise _wrong(sequence, what, length, f"0 to {room}, which is what {holder} holds{beside}")
        if op.cos is not None and length + max(appended(op), op.q.shape[1]) > op.cos.shape[0]:
            raise _wrong(sequence, what, length, f"its new tokens within the {op.cos.shape[0]} rows of {op.cos.name}")


def _check_pages(op: AttentionProblem, table: TensorSpec, args: Arguments) -> None:
    pages = args[table.position].cpu().long()
    wrong = pages_followed(op, args) & ((pages < 0) | (pages >= op.k.shape[0]))
    if wrong.any():
        sequence, column = wrong.nonzero()[0].tolist()
        needed = f"one of the {op.k.shape[0]} pages of {op.k.name}"
        raise _wrong(sequence, f"{table.name}[{sequence}, {column}]", int(pages[sequence, column]), needed)


def _check_bounds(op: AttentionProblem, args: Arguments) -> None:
    """Our kernels do without the caller's bounds, but other providers cut a sequence short at them."""
    for sequence, span in enumerate(spans(op, args)):
        queries = span.queries.stop - span.queries.start
        for name, bound, seen in (("max_seqlen_q", op.max_q, queries), ("max_seqlen_k", op.max_k, span.end)):
            if bound is not None and seen > bound:
                raise _wrong(sequence, name, bound, f"at least this sequence's {seen}")


def _check_appends(op: AttentionProblem, args: Arguments) -> None:
    """Sequences may share pages or a row for reading, but not the slots that their new keys go to."""
    table, size = op.table and args[op.table.position].tolist(), op.k.shape[1]
    writers: dict[tuple[int, int], int] = {}
    for sequence, span in enumerate(spans(op, args)):
        for position in range(span.cached, span.end):
            slot = (table[sequence][position // size] if table else span.row, position % size)
            if slot in writers:
                raise InvalidCallError(
                    f"sequence {sequence}: a new key goes to {op.k.name}[{slot[0]}, {slot[1]}], as does one of "
                    f"sequence {writers[slot]}; needs a slot of its own"
                )
            writers[slot] = sequence


def prepare(op: AttentionProblem, thorough: bool) -> Runner:
    def check(args: Arguments) -> None:
        check_scales(args, op.k_scale, op.v_scale)
        if op.cu_q is not None:
            _check_offsets(op.cu_q, args, op.q)
        if op.cu_k is not None:
            _check_offsets(op.cu_k, args, op.k if op.table is None else None)
        if thorough or not op.clamps_lengths:
            _check_lengths(op, args)
        _check_range(op.batch_idx, args, op.k.shape[0] - 1, f"a row of {op.k.name}")
        _check_range(op.leftpad, args, op.capacity, f"a position in {op.k.name}")
        if op.table is not None and op.capacity:
            _check_pages(op, op.table, args)
        if thorough:
            _check_bounds(op, args)
            if op.k_new is not None:
                _check_appends(op, args)

    return check
