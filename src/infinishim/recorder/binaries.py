"""Ask binutils, which come with the compiler, about the binaries that a program loaded."""

import os
import re
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from infinishim.recorder.symbols import OF_INTEREST, SYMBOLS

_SHORT_FORM = re.compile(r"(\w+ )?(infini::ops::Operator<.*>::)?Call(Returning)?<")


class Place(NamedTuple):
    symbol: str
    path: str = ""
    line: int = 0


class Linkage(NamedTuple):
    """A binary's legacy functions. Of those that the recorder knows, it lists the layers."""

    defined: frozenset[str] = frozenset()
    imported: frozenset[str] = frozenset()
    unknown: tuple[str, ...] = ()


def _output(*command: str, given: str = "") -> list[str]:
    try:
        done = subprocess.run(command, input=given.encode(), capture_output=True, check=True)
    except FileNotFoundError:
        raise OSError(f"{command[0]} is not on PATH; needs binutils") from None
    except subprocess.CalledProcessError as error:
        raise OSError(os.fsdecode(error.stderr).strip().partition("\n")[0]) from None
    return os.fsdecode(done.stdout).splitlines()


def _place(offset: int, frames: list[str]) -> Place:
    """`frames` alternates functions and positions, innermost first. Upstream's inlined short forms are not the site."""
    pairs = list(zip(frames[::2], frames[1::2], strict=False))
    function, position = next((pair for pair in pairs if not _SHORT_FORM.match(pair[0])), ("??", ""))
    symbol = f"{offset:#x}" if function == "??" else function
    found = re.fullmatch(r"(.+):([1-9]\d*)( \(discriminator \d+\))?", position)
    return Place(symbol, found[1], int(found[2])) if found and found[1] != "??" else Place(symbol)


def places(binary: str, offsets: Sequence[int]) -> dict[int, Place]:
    """Where in the source each instruction comes from, as far as the binary says."""
    frames: dict[int, list[str]] = {}
    for line in _output("addr2line", "-aifC", "-e", binary, given="".join(f"{offset:#x}\n" for offset in offsets)):
        if re.fullmatch(r"0x[0-9a-f]+", line):
            current = frames[int(line, 16)] = []
        else:
            current.append(line)
    return {offset: _place(offset, frames.get(offset, [])) for offset in offsets}


def legacy_symbols(binary: str) -> Linkage:
    listed = [line.split()[:2] for line in _output("nm", "-DP", binary)]
    unknown = sorted({name for name, _ in listed if name not in SYMBOLS and OF_INTEREST.match(name)})
    known = [(SYMBOLS[name].layer, kind in "Uwv") for name, kind in listed if name in SYMBOLS]
    return Linkage(
        frozenset(layer for layer, is_imported in known if not is_imported),
        frozenset(layer for layer, is_imported in known if is_imported),
        tuple(_output("c++filt", given="\n".join(unknown))) if unknown else (),
    )
