"""`infinishim run`: run a program with the shim installed, and say which legacy calls it made."""

import os
import sys
import time
from pathlib import Path
from typing import Annotated, NoReturn

import typer

import infinishim
from infinishim.audit.summary import print_summary
from infinishim.cli.ending import ledgers_of
from infinishim.cli.program import become, command_line, end_as, supervise
from infinishim.cli.usage import bad_input
from infinishim.compat import summarising
from infinishim.compat.children import install_in_children
from infinishim.core.policy import parse, process_policy, variable
from infinishim.routing.ledger.counting import RUN_VARIABLE, VARIABLE
from infinishim.routing.ledger.records import Reading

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
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="Refuse calls that this provider, or infiniops, would not take.")
    ] = None,
    batch_invariant: Annotated[
        bool, typer.Option("--batch-invariant", help="The same bits for a sequence in any batch.")
    ] = False,
    flash_attn: Annotated[bool, typer.Option("--flash-attn", help="Stand in for the flash_attn package too.")] = False,
    native: Annotated[
        bool, typer.Option("--native", help="Also record calls made from C++. The program may be an executable.")
    ] = False,
) -> None:
    """Run a legacy program through the router, then list its legacy call sites."""
    options = {
        "providers": providers, "fallback": fallback, "finite_cache": finite_cache or None, "check": check or None,
        "verify": verify, "on_mismatch": on_mismatch, "reproducers": reproducers, "tuning": tuning,
        "target": target, "batch_invariant": batch_invariant or None,
    }  # fmt: skip
    folder, run_name = Path(os.path.abspath(ledger)), f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
    with bad_input():
        install_in_children(flash_attn=flash_attn)
        if os.path.dirname(infinishim.__path__[0]) == os.getcwd():  # where the program would not look for it
            os.environ["PYTHONPATH"] += os.pathsep + os.getcwd()
        environment = {**os.environ, VARIABLE: str(folder), RUN_VARIABLE: run_name}
        environment |= _policy_variables({key: value for key, value in options.items() if value is not None})
        words = command_line(program, native)
        if native or os.name != "posix":
            _run_beside(words, environment, folder, run_name, native)
        become(words, environment | {summarising.VARIABLE: str(os.getpid())})


def _policy_variables(settings: dict[str, object]) -> dict[str, str]:
    """The policy reaches the program, and its children, through the environment."""
    parse(settings, lambda key: "--" + key.replace("_", "-"))
    variables = {
        variable(key): str(value.absolute() if isinstance(value, Path) else value) for key, value in settings.items()
    }
    os.environ.update(variables)
    policy = process_policy()
    if policy.providers:
        from infinishim.canonical.providers.registry import require_known

        require_known(policy.providers)
    if policy.target:
        from infinishim.canonical.targets import target_named

        target_named(policy.target)
    return variables


def _run_beside(words: list[str], environment: dict[str, str], folder: Path, run_name: str, native: bool) -> NoReturn:
    """An executable cannot print the summary, so this process stays to do it."""
    from infinishim.recorder import building, reading

    code = supervise(words, environment | (building.environment(folder, run_name) if native else {}))
    python = ledgers_of(folder, run_name)
    cpp = reading.finish(folder, run_name) if native else Reading([], [])
    print_summary(python.records + cpp.records, sys.stderr, cpp.notices)
    end_as(code)
