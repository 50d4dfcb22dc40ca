"""How a subcommand ends. Exit codes: 0 done, 1 a gate failed, 2 bad usage or input."""

import contextlib
import errno
import io
import os
import sys
from collections.abc import Iterator
from typing import NoReturn

import typer


def fail(message: object) -> NoReturn:
    print(f"infinishim: error: {message}", file=sys.stderr)
    raise typer.Exit(2)


@contextlib.contextmanager
def bad_input() -> Iterator[None]:
    """Show a `ValueError` or an `OSError` as one line, not as a traceback."""
    try:
        yield
    except (ValueError, OSError) as error:
        fail(error)


@contextlib.contextmanager
def failing_streams() -> Iterator[None]:
    """End with one line and exit code 2 if the output cannot be written, as on a full disk."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed, and `print` would fail or choose the other
            setattr(sys, name, io.StringIO())
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF, errno.EPIPE):
            raise
        with contextlib.suppress(OSError):
            where = error.filename or "the output"
            print(f"infinishim: error: {where} cannot be written: {error.strerror}", file=sys.stderr, flush=True)
        for descriptor in (1, 2):  # or Python would try again as it exits, and change the exit code
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        raise SystemExit(2) from None
