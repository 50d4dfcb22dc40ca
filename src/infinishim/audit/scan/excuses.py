"""Read the `infinishim: ignore` comments of a file in which only a run has shown a site."""

import os

from infinishim.audit.scan.cpp_lexer import tokenize
from infinishim.audit.scan.findings import EXCUSE
from infinishim.audit.scan.languages import CPP
from infinishim.audit.scan.python import comments
from infinishim.audit.scan.source import UnreadableError, decode, read_bytes, unix_lines


def excused_lines(path: str) -> set[int]:
    """Those that hold such a comment, or lie under one that stands alone."""
    is_cpp = path.lower().endswith(CPP)
    try:
        text = unix_lines(decode(read_bytes(path), python=not is_cpp).text) if os.path.isabs(path) else ""
    except UnreadableError:
        return set()
    if not EXCUSE.search(text):
        return set()
    if is_cpp:
        found = [(text.count("\n", 0, at) + 1, each) for at, each in tokenize(text).comments if EXCUSE.search(each)]
    else:
        found = [(token.start[0], token.string) for token in comments(text) if EXCUSE.search(token.string)]
    lines = text.split("\n")
    return {
        line + comment.count("\n") + 1 if comment.startswith(lines[line - 1].strip()) else line
        for line, comment in found
    }
