"""How a subcommand ends. Exit codes: 0 done, 1 a gate failed, 2 bad usage or input."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

import typer


class HandOver(BaseException):
    """Ends a subcommand and has `main` call `start`, clear of Typer's handling of exceptions and interrupts."""

    def __init__(self, start: Callable[[], None]) -> None:
        self.start = start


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
