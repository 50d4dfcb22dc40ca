"""Follow `#include` among the scanned files. With no search path to go by, a header is known by its path's end."""

import functools
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from infinishim.audit.scan.cpp import CppScan
from infinishim.audit.scan.cpp_scopes import Scope
from infinishim.audit.scan.source import UnreadableError, decode, read_bytes, unix_lines

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)', re.MULTILINE)
_NAMES_A_NAMESPACE = re.compile(r"\b(?:using\s+namespace\s|namespace\s+\w+\s*=|define\s+\w+\s)[\s:]*infini")


def text_of(path: str) -> str:
    try:
        return unix_lines(decode(read_bytes(path)).text) + "\n"
    except UnreadableError:  # the scan reports it
        return ""


def _namespaces_of(path: str) -> Scope | None:
    text = text_of(path)
    return CppScan(text).namespaces if _NAMES_A_NAMESPACE.search(text) else None


class Headers:
    def __init__(self, paths: Iterable[str]) -> None:
        self._named = defaultdict(list)
        for path in paths:
            self._named[os.path.basename(path)].append(path)
        self._includes = functools.cache(self._find_includes)
        self._namespaces = functools.cache(_namespaces_of)

    def namespaces(self, path: str) -> list[Scope]:
        """What a file's headers call upstream's namespaces, and which of them they open."""
        return [scope for each in self.reached(path) if each != path and (scope := self._namespaces(each))]

    def _find_includes(self, path: str) -> list[str]:
        found = []
        for written in _INCLUDE.findall(text_of(path)):
            beside = os.path.normpath(os.path.join(os.path.dirname(path), written))
            named = self._named.get(os.path.basename(beside), [])
            tail = os.sep + os.path.normpath(written)
            found += [beside] if os.path.isfile(beside) else [each for each in named if each.endswith(tail)]
        return found

    def reached(self, path: str) -> Iterator[str]:
        """The file and all that it includes, the nearest first."""
        seen, pending = {path}, deque([path])
        while pending:
            yield (path := pending.popleft())
            pending.extend(each for each in self._includes(path) if each not in seen)
            seen.update(self._includes(path))
