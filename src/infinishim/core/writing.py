"""Replace files so that a crash, a full disk or another writer leaves each one whole, and loses no one's work."""

import contextlib
import os
import re
import shutil
import signal
import socket
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping

AnyPath = str | os.PathLike[str]

_DRAFT = re.compile(r"\.infinishim-(?:(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-)?[0-9a-f]{12}\.tmp")
"""The name of a file's new contents, until they take its place."""

_ABANDONED_AFTER_S = 3600
_ATTEMPTS = 20
_DESCRIPTOR = re.compile(r"/(?:dev|proc/\w+)/fd/(\d+)")


class ChangedError(OSError):
    """A file no longer holds what was read from it."""


def same_file(first: AnyPath, second: AnyPath) -> bool:
    """Neither need exist."""
    try:
        return os.path.samefile(first, second)
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)


def write_file(path: AnyPath, contents: str | bytes) -> None:
    """Text as UTF-8. Makes the folder if need be."""
    data = contents.encode() if isinstance(contents, str) else contents
    if os.path.isdir(path):
        raise ValueError(f"{path} is a folder; needs the name of a file")
    descriptor = _descriptor_named(os.path.abspath(path))
    if descriptor is not None or (os.path.exists(path) and not os.path.isfile(path)):  # a stream is not replaced
        with _naming(path), open(path if descriptor is None else os.dup(descriptor), "wb") as file:
            file.write(data)
        return
    with _naming(path):
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    write_all({os.fspath(path): data})


def write_all(contents: Mapping[str, bytes], expected: Mapping[str, bytes | None] | None = None) -> None:
    """No file changes until every new one is on disk. Links and permissions stay.

    Args:
        expected: What files must still hold, or None for one that must not exist.

    Raises:
        ChangedError: if one does not.
    """
    expected, drafts = expected or {}, dict[str, str]()
    sweep_beside(contents)
    with _signals_held() as signals:
        try:
            for path, data in contents.items():
                folder = os.path.dirname(os.path.realpath(path))
                drafts[path] = os.path.join(folder, f".infinishim-{_host()}-{os.getpid()}-{os.urandom(6).hex()}.tmp")
                with _naming(path):
                    _stage(path, drafts[path], data)
                if signals:
                    raise InterruptedError("stopped by a signal; nothing was written")
            _check(expected, expected, "nothing was written")
            for done, (path, draft) in enumerate(drafts.items()):
                _check(expected.keys() & {path}, expected, f"{done} of the {len(drafts)} files were written")
                with _naming(path):
                    os.replace(draft, os.path.realpath(path))
        finally:
            for draft in drafts.values():
                with contextlib.suppress(OSError):
                    os.remove(draft)


def update(path: AnyPath, change: Callable[[bytes | None], bytes]) -> None:
    """Replace a file that others update too with `change` of what it holds, which is None if it does not exist."""
    name = os.fspath(path)
    with _turn_in(os.path.dirname(os.path.realpath(name))):
        for _ in range(_ATTEMPTS):
            before = _held_by(name)
            with contextlib.suppress(ChangedError):
                return write_all({name: change(before)}, {name: before})
    raise ChangedError(f"{name} keeps changing; nothing was written")


def sweep_beside(paths: Iterable[str]) -> None:
    """Remove the drafts that killed writers left in these files' folders."""
    for folder in {os.path.dirname(os.path.realpath(path) if os.path.islink(path) else path) for path in paths}:
        with contextlib.suppress(OSError):
            for draft in filter(None, map(_DRAFT.fullmatch, os.listdir(folder or "."))):
                path = os.path.join(folder, draft[0])
                with contextlib.suppress(OSError):
                    is_orphan = draft["host"] == _host() and not _is_running(int(draft["pid"]))
                    if is_orphan or time.time() - os.stat(path).st_ctime > _ABANDONED_AFTER_S:
                        os.remove(path)


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"


def _is_running(pid: int) -> bool:
    try:
        if os.name == "posix":
            os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def _descriptor_named(path: str) -> int | None:
    """Of /dev/stdout and its like. Behind them may be a regular file, which the shell opened to append to."""
    for _ in range(8):
        if match := _DESCRIPTOR.fullmatch(path):
            return int(match[1])
        if not os.path.islink(path):
            break
        path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
    return None


@contextlib.contextmanager
def _naming(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"{path} cannot be written: {error.strerror}") from None


def _stage(path: str, draft: str, data: bytes) -> None:
    exists = os.path.exists(path)
    if exists and not os.access(path, os.W_OK):
        raise PermissionError(0, "Permission denied")
    with open(draft, "xb") as file:
        if exists:  # first, so that a private file's contents are never open to others
            with contextlib.suppress(PermissionError, AttributeError):
                os.chown(draft, os.stat(path).st_uid, os.stat(path).st_gid)
            shutil.copystat(path, draft)
            os.utime(draft)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _held_by(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return None


def _check(paths: Iterable[str], expected: Mapping[str, bytes | None], outcome: str) -> None:
    if changed := [path for path in paths if _held_by(path) != expected[path]]:
        raise ChangedError(f"{', '.join(changed)} changed after being read, and is kept; {outcome}. Run this again")


@contextlib.contextmanager
def _signals_held() -> Iterator[list[int]]:
    """Put off, to the end of the block, the signals that would end the process. Lists those that have come."""
    come: list[int] = []
    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in filter(None, (getattr(signal, name, None) for name in ("SIGTERM", "SIGHUP", "SIGINT"))):
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                before[number] = signal.signal(number, lambda number, frame: come.append(number))
    try:
        yield come
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if come:
            signal.raise_signal(come[0])


@contextlib.contextmanager
def _turn_in(folder: str) -> Iterator[None]:
    """Have the writers of one host take turns, where the file system has locks. Leaves no lock file behind."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
