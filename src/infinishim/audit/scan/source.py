"""Read a source file in whatever encoding it has."""

import codecs
import contextlib
import io
import os
import stat
import tokenize
from typing import NamedTuple

MAX_BYTES = 8 << 20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF32_BE, "utf-32"), (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"),
)  # fmt: skip


class UnreadableError(ValueError):
    """Says why a file cannot be scanned."""


class BinaryError(UnreadableError):
    """The file is no text."""


class PointerError(BinaryError):
    """The file only stands in for one that Git LFS has not fetched."""


class Source(NamedTuple):
    text: str
    """With its line ends as they are in the file."""
    encoding: str


def read_bytes(path: str, limit: int = MAX_BYTES) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableError("not a regular file")
        if status.st_size > limit:
            raise UnreadableError(f"{status.st_size:,} bytes; the limit is {limit >> 20} MiB")
        with open(path, "rb", buffering=0) as file:
            data = file.read()
    except OSError as error:
        raise UnreadableError(error.strerror or str(error)) from None
    if data.startswith(b"version https://git-lfs."):
        raise PointerError("a Git LFS pointer; run `git lfs pull`")
    return data


def decode(data: bytes, *, python: bool = False) -> Source:
    """By byte-order mark, else by Python's coding comment, else as the first of UTF-8, GBK and Latin-1 to fit."""
    encodings = [encoding for mark, encoding in _MARKS if data.startswith(mark)][:1]
    if python and not encodings:
        with contextlib.suppress(SyntaxError, LookupError, ValueError):
            encodings.append(tokenize.detect_encoding(io.BytesIO(data).readline)[0])
    for encoding in (*encodings, "utf-8", "gb18030"):
        with contextlib.suppress(ValueError, LookupError):
            source = Source(data.decode(encoding), encoding)
            break
    else:
        source = Source(data.decode("latin-1"), "latin-1")
    if "\0" in source.text:
        raise BinaryError("holds NUL bytes; needs text, with a byte-order mark if it is UTF-16")
    return source


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
