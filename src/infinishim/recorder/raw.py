"""Read the files in which the recorder counts. `journal.h` writes them."""

import math
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from infinishim.core.call import Call, LiveValue
from infinishim.core.platform import CPU, Platform
from infinishim.core.specs import TensorSpec
from infinishim.recorder.symbols import SYMBOLS, Symbol, described_by

SUFFIX = ".calls"

_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_VIEW_DTYPES = (*_INTEGERS, "float16", "bfloat16", "float32", "float64")
_CORE_DTYPES = (
    "invalid", "uint8", "bool", *_INTEGERS, "float8_e4m3fn", "float16", "float32", "float64", "complex16",
    "complex32", "complex64", "complex128", "bfloat16",
)  # fmt: skip
# Upstream's libraries number later devices differently from release to release.
_VENDORS = ("cpu", "nvidia", "cambricon", "ascend", "metax", "moore", "iluvatar")
_DEVICE_TYPES = {"cpu": "cpu", "cambricon": "mlu", "ascend": "npu", "moore": "musa"}


class Tally(NamedTuple):
    call: Call
    calls: int
    binary: str
    offset: int
    """Of the call instruction."""
    built: int
    """The binary's modification time when it ran, in nanoseconds."""
    nested: bool
    mixed: bool


@dataclass
class Journal:
    path: Path
    pid: int = 0
    root: str = ""
    tallies: list[Tally] = field(default_factory=list)
    libraries: list[str] = field(default_factory=list)
    """Those that define or use upstream's operators."""
    notices: list[str] = field(default_factory=list)


def _named(names: tuple[str, ...], number: int) -> str:
    return names[number] if 0 <= number < len(names) else "other"


def _tensor(name: str, kind: str, numbers: list[int]) -> tuple[TensorSpec, Platform]:
    dtype, itemsize, device, index, misalignment, *sizes = numbers
    if min(sizes, default=0) < 0:
        raise ValueError(f"{name} has a negative stride")
    vendor = _named(_VENDORS, device)
    platform = Platform(vendor, _DEVICE_TYPES.get(vendor, "cuda"))
    return TensorSpec(
        name, 0, tuple(sizes[: len(sizes) // 2]), tuple(sizes[len(sizes) // 2 :]),
        _named(_VIEW_DTYPES if kind in "VW" else _CORE_DTYPES, dtype), itemsize,
        "cpu" if vendor == "cpu" else f"{platform.device_type}:{index}", misalignment,
    ), platform  # fmt: skip


def _scalar(kind: str, numbers: list[int]) -> Any:
    bits = struct.pack("q", numbers[0])
    if kind in "frd":
        return struct.unpack("d", bits)[0]
    if kind == "s":
        return bits.rstrip(b"\0").decode(errors="replace")
    if kind == "y":
        return _named(_VIEW_DTYPES, numbers[0])
    return tuple(numbers[1:]) if kind == "v" else bool(numbers[0]) if kind == "b" else numbers[0]


def _allocated_out(values: dict[str, Any]) -> TensorSpec:
    """What a function that returns its result makes for it."""
    if "logits" in values:
        return values["logits"]._replace(name="out", shape=(), strides=(), dtype="int32", itemsize=4, misalignment=0)
    like = values.get("q") or values["x"]
    shape = (*like.shape[:-1], *(values.get("v_cache") or values.get("v") or like).shape[-1:])
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return like._replace(name="out", shape=shape, strides=strides, misalignment=0)


def _call(symbol: Symbol, fields: list[str]) -> Call:
    """With the arguments in the order, and the meaning, that they have when Python makes the call."""
    live = [name for name, kind in symbol.arguments if name and kind in "FIP"]
    described = described_by(symbol) if symbol.layer == "Launch" else symbol
    values: dict[str, Any] = {}
    platforms = []
    for (name, kind), text in zip(described.arguments, fields, strict=True):
        numbers = [int(word) for word in text.split()]
        if numbers and kind in "TOVWD":
            values[name], platform = _tensor(name, kind, numbers)
            platforms.append(platform)
        elif name and kind not in "FIP":
            values[name] = _scalar(kind, numbers) if numbers else None
    if symbol.returns_out:
        values["out"] = _allocated_out(values)
    if "algo" in values:
        values["is_neox"] = values.pop("algo") == 0  # GPT-J, which the legacy operator calls NeoX
    values = {name: LiveValue(name, 0) for name in live} | values
    names = [name.replace("algo", "is_neox") for name, _ in symbol.arguments if name]
    names = [*dict.fromkeys([*names, *values])]
    if symbol.layer != "Ops":  # InfiniCore puts what is written first
        written = ["out"] if "out" in values else ["k_cache", "v_cache"]
        names = [*(name for name in names if name not in written), *written]
    placed = [
        value._replace(position=at) if isinstance(value, TensorSpec | LiveValue) else value
        for at, value in enumerate(map(values.get, names))
    ]
    return Call(symbol.operator, tuple(names), tuple(placed), platforms[0] if platforms else CPU)


def _entries(data: bytes) -> Iterator[tuple[int, list[str]]]:
    at = 0
    while at < len(data):
        count, length = struct.unpack_from("QQ", data, at)
        (text,) = struct.unpack_from(f"{length}s", data, at + 16)
        yield count, os.fsdecode(text).split("\0")[:-1]
        at += 16 + length + -length % 8


def _add(journal: Journal, count: int, kind: str, *fields: str) -> None:
    if kind == "library":
        journal.libraries.append(fields[0])
    elif kind == "overflow":
        journal.notices.append("a process had more C++ sites and layouts than the recorder holds; some are missing")
    elif kind == "unreadable":
        journal.notices.append(
            f"C++ calls of {SYMBOLS[fields[0]].operator} are missing: the recorder cannot read their tensors"
        )
    else:
        name, binary, numbers, *arguments = fields
        offset, built, nested, mixed = map(int, numbers.split())
        call = _call(SYMBOLS[name], arguments)
        journal.tallies.append(Tally(call, count, binary, offset, built, bool(nested), bool(mixed)))


def read_journal(path: Path) -> Journal | None:
    """None if the file is not the recorder's."""
    entries = _entries(path.read_bytes())
    try:
        _, (kind, version, pid, root) = next(entries)
    except (StopIteration, ValueError, struct.error):
        return None
    if (kind, version) != ("infinishim-calls", "1"):
        return None
    journal = Journal(path, int(pid), root)
    try:
        for count, fields in entries:
            try:
                _add(journal, count, *fields)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                journal.notices.append(f"a record of C++ calls cannot be read ({error}); skipped")
    except struct.error:
        journal.notices.append(f"{path} ends in a torn entry; skipped")
    return journal
