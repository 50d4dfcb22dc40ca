"""`infinishim bench`: time every installed provider, and save the winning order."""

import dataclasses
import fnmatch
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from infinishim.cli.usage import bad_input
from infinishim.core import tuning
from infinishim.routing.ledger.records import read_ledgers

if TYPE_CHECKING:
    from infinishim.cli.measuring.trials import Trial
    from infinishim.cli.measuring.workloads import Workload

_CPU_FLOPS = 10**10
_CPU_BYTES = 300 * 2**20
_LEDGER_SHAPES = 24


def command(
    ledger: Annotated[Path | None, typer.Option(help="Measure the shapes in this ledger.")] = None,
    workloads: Annotated[Path | None, typer.Option(help="Measure the rows of this JSON Lines file.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Workloads by name, such as 'decode-*'.")] = None,
    providers: Annotated[str | None, typer.Option(help="Default: all that can run here, and legacy.")] = None,
    page_size: Annotated[int | None, typer.Option(min=1, help="Override each workload's page size.")] = None,
    graphs: Annotated[bool, typer.Option("--graphs", help="Rank by time in a CUDA graph, not eager.")] = False,
    save: Annotated[Path | None, typer.Option(help="Write the winning orders here, for INFINISHIM_TUNING.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Check and time paged attention on every installed provider. Exits with 1 if one answers wrongly."""
    from rich.console import Console
    from rich.progress import track

    from infinishim.cli.measuring.scene import Scene
    from infinishim.cli.measuring.trials import run_trial, winning_orders
    from infinishim.dispatch.detect import default_device, platform_of

    device = default_device()
    with bad_input():
        if graphs and not device.startswith("cuda"):
            raise ValueError(f"--graphs is given, but the device is {device}; needs a CUDA device")
        rows = _choose(ledger, workloads, only, device)
        names = _providers(providers, device)
        if save is not None:
            _check_save(save)
    trials: list[Trial] = []
    for row in track(rows, "Measuring", console=Console(stderr=True), transient=True, auto_refresh=False):
        scene = Scene(dataclasses.replace(row, page_size=page_size or row.page_size), device)
        trials += [run_trial(scene, name) for name in names]
    orders = winning_orders(trials, graphs)
    machine = tuning.architecture(platform_of(device))
    if as_json:
        results = [dataclasses.asdict(trial) for trial in trials]
        print(json.dumps({"schema": 1, "architecture": machine, "trials": results, "orders": orders}, indent=2))
    else:
        _print_table(trials, graphs)
        print(*(f"{machine} {kind}: {', '.join(order)}" for kind, order in orders.items()), sep="\n")
    if save is not None:
        with bad_input():
            tuning.save(save, machine, orders)
        print(f"Saved. Load it with INFINISHIM_TUNING={save}.", file=sys.stderr)
    raise typer.Exit(1 if any(trial.wrong for trial in trials) else 0)


def _choose(ledger: Path | None, file: Path | None, patterns: list[str] | None, device: str) -> list["Workload"]:
    from infinishim.cli.measuring.workloads import ASSUMED_KEYS, BUILT_IN, ledger_workloads, read_workloads

    if ledger and file:
        raise ValueError("--ledger and --workloads are both given; needs one or the other")
    if ledger:
        reading = read_ledgers(ledger)
        note = f"A ledger holds no lengths: sequences get {ASSUMED_KEYS} keys, or what their table holds."
        print(*reading.notices, note, sep="\n", file=sys.stderr)
        known = ledger_workloads(reading.records)
    else:
        known = read_workloads(file or BUILT_IN)
    if patterns:
        rows = [row for row in known if any(fnmatch.fnmatchcase(row.name, pattern) for pattern in patterns)]
    elif ledger:
        rows = known[:_LEDGER_SHAPES]
    elif device == "cpu" and not file:
        rows = [row for row in known if row.flops < _CPU_FLOPS and row.kv_bytes < _CPU_BYTES]
    else:
        rows = known
    if not rows:
        names = ", ".join(row.name for row in known) or "no paged attention call"
        raise ValueError(f"nothing to measure: {ledger or file or 'the benchmark'} has {names}")
    if len(rows) < len(known) and not patterns:
        print(f"Measuring {len(rows)} of {len(known)} workloads; --only '*' takes them all.", file=sys.stderr)
    return rows


def _providers(given: str | None, device: str) -> list[str]:
    from infinishim.canonical.providers import registry
    from infinishim.dispatch.detect import platform_of
    from infinishim.kernels.attention import Attention

    if given:
        names = given.replace(",", " ").split()
        registry.require_known((name for name in names if name != "legacy"), "--providers")
        return names
    vendors = (platform_of(device).vendor, "cpu")
    found = filter(None, map(registry.provider, registry.names()))
    fitting = [
        provider.name
        for provider in found
        if provider.platform.vendor in vendors and any(issubclass(Attention, kind) for kind in provider.implementations)
    ]
    return [*(name for name in fitting if not registry.status(name).problem), "legacy"]


def _check_save(path: Path) -> None:
    """Before measuring, so that a bad path fails early."""
    if not path.parent.is_dir():
        raise ValueError(f"--save is {path}; needs a path in a folder that exists")
    if path.exists():
        tuning.load(path)


def _print_table(trials: list["Trial"], by_graph: bool) -> None:
    from rich.console import Console
    from rich.table import Table

    def ranked_time(trial: "Trial") -> float:
        return (trial.graph_us if by_graph else trial.eager_us) or 0.0

    table = Table("workload", "provider", box=None)
    for heading in ("eager µs", "graph µs", "vs best", "error"):
        table.add_column(heading, justify="right")
    table.add_column("")
    for trial in trials:
        rivals = [ranked_time(other) for other in trials if other.workload == trial.workload and ranked_time(other)]
        table.add_row(
            trial.workload,
            trial.provider,
            *(f"{time:,.1f}" if time else "-" for time in (trial.eager_us, trial.graph_us)),
            f"{ranked_time(trial) / min(rivals):.2f}x" if ranked_time(trial) else "-",
            "-" if trial.error is None else f"{trial.error:.1e}",
            "WRONG ANSWER" if trial.wrong else trial.skipped and f"refused: {trial.skipped}",
        )
    Console(markup=False, highlight=False, width=160).print(table)
