"""How a subcommand ends on bad input. Exit codes: 0 done, 1 a gate failed, 2 bad usage or input."""

import contextlib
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
