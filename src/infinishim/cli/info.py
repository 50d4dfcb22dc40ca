"""`infinishim info`: what is installed, what can run here, and whether a provider is right on this device."""

import platform as python
import warnings
from collections import Counter
from importlib import metadata
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from infinishim.cli.usage import bad_input, fail

if TYPE_CHECKING:
    from infinishim.canonical.conformance import Result


def command(
    check: Annotated[
        str | None,
        typer.Option(metavar="PROVIDER", help="Run the conformance suite on this provider. Exits 1 if it fails."),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="With --check, run the cases whose names contain TEXT. Repeatable."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="Such as cuda:1 or cpu. The default is this machine's accelerator.")
    ] = None,
) -> None:
    """Show versions, the device and each provider; or check one provider on this device."""
    # Not at the top, so that `infinishim --help` does not wait for torch.
    from infinishim.dispatch.detect import default_device, usable_device

    if only and check is None:
        fail("--only is given without --check; needs a provider to check")
    with bad_input():
        device = usable_device(device or default_device())
    # Markdown, and never folded when piped, so that it can be pasted into a bug report.
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "infinishim skips provider")  # the tables say so
        if check is None:
            _show_providers(console, device)
        else:
            _check(console, check, only or [], device)


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _show_machine(console: Console, device: str) -> None:
    import torch

    from infinishim.dispatch.detect import device_name, platform_of

    platform = platform_of(device)
    facts = [f"platform {platform.vendor}"]
    if any(platform.capability):
        facts.append("capability {}.{}".format(*platform.capability))
    if platform.triton and not platform.is_accelerator:
        facts.append("Triton's interpreter is on")
    console.print(
        f"infinishim {_version('infinishim')}, Python {python.python_version()}, torch {torch.__version__}, "
        f"Triton {_version('triton')}, {python.system()} {python.machine()}"
    )
    console.print(f"Device: {', '.join(filter(None, (device, device_name(device), *facts)))}")


def _show_paths(console: Console, device: str) -> None:
    from infinishim.dispatch.detect import platform_of

    platform = platform_of(device)
    if platform.prefers_triton:
        from infinishim.kernels.attention.paths import slower_paths

        console.print(f"Attention in Triton: {'; '.join(slower_paths(device, platform)) or 'takes its fastest paths'}")


def _table(*headings: str) -> Table:
    table = Table(*headings, box=box.MARKDOWN)
    for column in table.columns:
        column.overflow = "fold"
    return table


def _print(console: Console, table: Table) -> None:
    for line in console.render_lines(table, pad=False):
        console.print("".join(segment.text for segment in line).rstrip())


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def _show_providers(console: Console, device: str) -> None:
    from infinishim.canonical.conformance import obstacles
    from infinishim.canonical.providers import infiniops, registry
    from infinishim.dispatch.detect import platform_of

    table = _table("Provider", "What", "Here", "Has run on")
    for name in registry.names():
        provider, version = registry.provider(name), registry.status(name).version
        if problems := obstacles(name, device):
            here = f"unavailable: {'; '.join(problems)}"
        else:
            here = f"available: {version}" if version else "available"
            if name == registry.UPSTREAM:
                here += f", for {', '.join(infiniops.operators(platform_of(device).device_type))}"
        summary, verified = "a plugin", "unknown"
        if provider is not None:
            summary, verified = provider.summary, provider.verified or "has not run on its hardware"
        table.add_row(*map(_cell, (name, summary, here, verified)))
    for name, value in registry.shadowed():
        table.add_row(name, "a plugin", _cell(f"skipped: {value} takes the name of a built-in"), "unknown")
    _show_machine(console, device)
    _show_paths(console, device)
    _print(console, table)
    console.print("`infinishim info --check PROVIDER` tests a provider on this device.")


def _row(name: str, result: "Result") -> tuple[str, ...]:
    error = "" if result.error is None else f"{result.error:.1e}"
    return name, str(result.page_size or ""), result.outcome, error, _cell(result.notes)


def _check(console: Console, name: str, only: list[str], device: str) -> None:
    from infinishim.canonical import conformance
    from infinishim.canonical.providers import registry

    with bad_input():
        registry.require_known([name], "--check")
    cases = [case for case in conformance.CASES if not only or any(text in case.name for text in only)]
    if not cases:
        fail(f"--only is {only}; needs part of the name of a case, such as 'decode' or 'cache write'")
    provider, problems = registry.provider(name), conformance.obstacles(name, device)
    if provider is None or problems:
        fail(f"{name} cannot run on {device}: {'; '.join(problems)}")

    table, outcomes = _table("Case", "Page", "Result", "Error", "Notes"), Counter[str]()
    for number, case in enumerate(cases, start=1):
        # Plain lines, so that a log shows them too, and ends on the case that hung or took the process down.
        typer.echo(f"Checking {number} of {len(cases)}: {case.name}", err=True)
        result = conformance.check(provider, case, device)
        table.add_row(*_row(case.name, result))
        outcomes[result.outcome] += 1
    _show_machine(console, device)
    console.print(f"Provider: {', '.join(filter(None, (name, registry.status(name).version)))}")
    _print(console, table)
    passed, failed, refused, skipped = (outcomes[word] for word in ("pass", "FAIL", "refused", "skipped"))
    console.print(f"{passed} passed, {failed} failed, {refused} refused, {skipped} skipped")
    if failed:
        raise typer.Exit(1)
    if not passed:
        fail(f"{name} took none of the cases, so nothing was checked")
