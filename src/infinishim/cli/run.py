"""`infinishim run`: run a program with the shim installed, and say which legacy calls it made."""

import atexit
import contextlib
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from infinishim.audit.summary import print_summary
from infinishim.cli.program import program_starter
from infinishim.cli.usage import HandOver, bad_input
from infinishim.compat import install
from infinishim.compat.children import install_in_children
from infinishim.core.policy import parse, process_policy, variable
from infinishim.routing.ledger.counting import LEDGER, VARIABLE
from infinishim.routing.ledger.records import Record, read_ledgers

# Everything from the script's name on is the program's own.
CONTEXT_SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}


def command(
    program: Annotated[list[str], typer.Argument(help="The script, or -m and a module, and then its arguments.")],
    ledger: Annotated[Path, typer.Option(envvar=VARIABLE, help="Folder for the ledger.")] = Path(".infinishim"),
    providers: Annotated[str | None, typer.Option(help="Providers to try, in order, such as fa2,native.")] = None,
    fallback: Annotated[bool | None, typer.Option(help="Whether refused calls may run on legacy.")] = None,
    finite_cache: Annotated[bool, typer.Option("--finite-cache", help="Promise no NaN in unused slots.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Validate index values; costs a sync.")] = False,
    verify: Annotated[str | None, typer.Option(metavar="RATE", help="Share of calls to verify, 0 to 1.")] = None,
    on_mismatch: Annotated[str | None, typer.Option(metavar="warn|raise", help="When verifying fails.")] = None,
    reproducers: Annotated[Path | None, typer.Option(help="Folder for the inputs of such calls.")] = None,
    tuning: Annotated[Path | None, typer.Option(help="Provider orders from `infinishim bench --save`.")] = None,
) -> None:
    """Run a legacy program through the router, then list its legacy call sites."""
    options = {
        "providers": providers, "fallback": fallback, "finite_cache": finite_cache or None, "check": check or None,
        "verify": verify, "on_mismatch": on_mismatch, "reproducers": reproducers, "tuning": tuning,
    }  # fmt: skip
    with bad_input():
        _set_policy({key: value for key, value in options.items() if value is not None})
        start = program_starter(program)
    folder = ledger.absolute()
    install()
    install_in_children()
    run_name = LEDGER.record_into(folder)
    leader, home = os.getpid(), os.getcwd()

    def summarise() -> None:
        if os.getpid() == leader:
            with contextlib.suppress(OSError):
                os.chdir(home)
            with contextlib.suppress(OSError, ValueError, AttributeError):  # the program closed or dropped it
                sys.stdout.flush()
            print_summary(_records(folder, run_name), sys.stderr)

    # At exit, so that the program's own threads, workers and exit handlers have made their calls.
    atexit.register(summarise)
    raise HandOver(start)


def _set_policy(settings: dict[str, object]) -> None:
    """Through the environment, which child processes inherit."""
    parse(settings, lambda key: "--" + key.replace("_", "-"))
    for key, value in settings.items():
        os.environ[variable(key)] = str(value.absolute() if isinstance(value, Path) else value)
    if names := process_policy().providers:
        from infinishim.canonical.providers.registry import require_known

        require_known(names)


def _records(folder: Path, run_name: str) -> list[Record]:
    """This process's records, which are in memory whatever became of the folder, and its children's."""
    children = [path for path in folder.glob(f"{run_name}-*.jsonl") if str(path) != LEDGER.path]
    return LEDGER.records() + read_ledgers(*children).records
