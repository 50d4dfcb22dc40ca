"""The `infinishim` command. Each subcommand is the function `command` of the module of its name."""

import importlib
import sys
from typing import Annotated

import typer

from infinishim import __version__
from infinishim.cli.usage import failing_streams

COMMANDS = ("run", "audit", "migrate", "info", "bench", "plan", "replay")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"infinishim {__version__}")
        raise typer.Exit


def build(names: tuple[str, ...] = COMMANDS) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

    @app.callback()
    def infinishim(
        version: Annotated[
            bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
        ] = False,
    ) -> None:
        """Carry InfiniTensor's legacy *_infinilm operators across to the canonical ones."""

    for name in names:
        module = importlib.import_module(f"{__package__}.{name}")
        app.command(name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(module.command)
    return app


def main() -> None:
    # Only the chosen subcommand is imported, so that none waits for another's libraries.
    chosen = tuple(name for name in sys.argv[1:2] if name in COMMANDS)
    with failing_streams():
        build(() if sys.argv[1:] == ["--version"] else chosen or COMMANDS)(prog_name="infinishim")
