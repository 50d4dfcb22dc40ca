"""Checks on the values of a linear-attention call's offsets and state slots."""

from itertools import pairwise

from infinishim.core.errors import InvalidCallError
from infinishim.core.specs import TensorSpec
from infinishim.core.views import Arguments, Runner
from infinishim.kernels.linear.problem import Requests


def _wrong(sequence: int, spec: TensorSpec, at: int, seen: int, needed: str) -> InvalidCallError:
    return InvalidCallError(f"sequence {sequence}: {spec.name}[{at}] is {seen}; needs {needed}")


def _check_offsets(spec: TensorSpec, offsets: list[int], tokens: int) -> None:
    for at, (before, offset) in enumerate(pairwise([0, *offsets])):
        if not before <= offset <= tokens:
            raise _wrong(max(at - 1, 0), spec, at, offset, f"{before} to {tokens}, the number of tokens")


def _checked_slots(requests: Requests, spec: TensorSpec | None, args: Arguments) -> list[int]:
    if spec is None:
        return list(range(requests.count))
    slots = args[spec.position].tolist()
    for sequence, slot in enumerate(slots):
        if slot >= requests.slots:
            needed = f"one of the {requests.slots} slots of {requests.state.name}, or a negative one to skip"
            raise _wrong(sequence, spec, sequence, slot, needed)
    return slots


def _check_races(spec: TensorSpec, reads: list[int], writes: list[int]) -> None:
    served = [at for at, slots in enumerate(zip(reads, writes, strict=True)) if min(slots) >= 0]
    writers: dict[int, int] = {}
    for verb, slots in (("writes", writes), ("reads", reads)):
        for sequence in served:
            writer = writers.get(slots[sequence], sequence)
            if writer != sequence:
                needed = f"a slot of its own, and sequence {sequence} {verb} this one"
                raise _wrong(writer, spec, writer, slots[sequence], needed)
            writers[writes[sequence]] = sequence


def prepare(requests: Requests, thorough: bool) -> Runner:
    def check(args: Arguments) -> None:
        if requests.offsets is not None:
            _check_offsets(requests.offsets, args[requests.offsets.position].tolist(), requests.tokens)
        reads = _checked_slots(requests, requests.reads, args)
        writes = _checked_slots(requests, requests.writes, args)
        if thorough and requests.writes is not None:
            _check_races(requests.writes, reads, writes)

    return check
