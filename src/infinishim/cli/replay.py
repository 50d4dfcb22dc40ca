"""`infinishim replay`: run a reproducer again, beside an independent implementation."""

from pathlib import Path
from typing import Annotated

import typer

from infinishim.cli.usage import bad_input, fail


def command(
    reproducer: Annotated[Path, typer.Argument(help="A file that shadow verification saved.")],
    provider: Annotated[str | None, typer.Option(help="Try this provider, or `legacy`, instead.")] = None,
    device: Annotated[str | None, typer.Option(help="Default: the kind it was saved from, else the CPU.")] = None,
) -> None:
    """Run a saved mismatch again. Exits with 1 if the results still differ."""
    from infinishim.core.errors import NoProviderError
    from infinishim.routing.rerun import rerun

    try:
        with bad_input():
            plan, verdict = rerun(reproducer, provider, device)
    except NoProviderError as error:
        fail(f"{error}\nTo replay it elsewhere, pass --provider.")
    print(plan.call.operator, *plan.call.layout(), sep="\n  ")
    print(f"route: {plan.decision.provider or 'legacy'}")
    print(f"error: {verdict.error:.3g} in {verdict.argument}; {verdict.tolerance:.3g} is allowed")
    print("the results agree" if verdict.agrees else "MISMATCH")
    raise typer.Exit(0 if verdict.agrees else 1)
