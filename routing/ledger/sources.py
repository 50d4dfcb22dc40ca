"""The digest of the code that makes a call, which is not that of its file if the file was edited since."""

import contextlib
import functools
import os
import sys
import time
import warnings
from collections.abc import Hashable, Iterator
from pathlib import Path
from types import CodeType, FrameType

from infinishim.core.imported import TEXTS
from infinishim.routing.ledger.records import EDITED, source_digest


def _process_start() -> float:
    """A moment before it, as files are stamped by a coarser clock. Where the system does not say, all files are new."""
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK") - 0.1
    except (OSError, AttributeError):
        return 0.0


_STARTED = _process_start()


def _essence(code: CodeType) -> Hashable:
    constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
    return code.co_name, code.co_code, code.co_names, repr(constants), tuple(code.co_lines())


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _within(each)


@functools.lru_cache(maxsize=8)
def _compiled(text: bytes) -> frozenset[Hashable]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return frozenset(map(_essence, _within(compile(text, "", "exec", dont_inherit=True))))
    except (SyntaxError, ValueError, RecursionError):
        return frozenset()


def _running(path: str) -> Iterator[CodeType]:
    """The code from `path` that is on this thread's stack, unless pytest has rewritten it."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if os.path.abspath(frame.f_code.co_filename) == path and "@py_builtins" not in frame.f_globals:
            yield frame.f_code
        frame = frame.f_back


def digest_of_running(path: str) -> str:
    """For a call from `path` that this thread is making. `EDITED` if that text is lost, and empty if unknown."""
    texts, is_new = [TEXTS[path]] if path in TEXTS else [], True
    with contextlib.suppress(OSError, ValueError):
        is_new = os.stat(path).st_ctime > _STARTED
        if os.path.isfile(path):
            texts.append(Path(path).read_bytes())
    # Code can come by `exec`, from before the imports were watched, or from before a reload.
    running = [_essence(code) for code in _running(path)] if is_new else []
    for text in texts:
        if not running or _compiled(text).issuperset(running):
            return source_digest(text)
    return EDITED if texts else ""
