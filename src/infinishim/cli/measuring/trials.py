"""Try every provider on a workload, and rank them by kind of call."""

import functools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from infinishim.canonical.ranking import kind_of
from infinishim.cli.measuring.scene import Scene
from infinishim.cli.measuring.timers import eager_time, graph_time
from infinishim.core.errors import ProviderRefusedError
from infinishim.kernels.attention import Attention
from infinishim.routing.settings import policy


@dataclass
class Trial:
    workload: str
    kind: str
    provider: str
    skipped: str = ""
    """Why the provider did not run."""
    error: float | None = None
    wrong: bool = False
    eager_us: float | None = None
    graph_us: float | None = None


def _call(scene: Scene, args: tuple[object, ...]) -> None:
    # As the stand-in does, but for the warning and the ledger, which are not about a benchmark's own calls.
    plan, ready = scene.route.dispatcher.resolve(args)
    plan.run(ready)


def run_trial(scene: Scene, provider: str) -> Trial:
    """Check a provider's answer and, if it is right, time it."""
    args = scene.arguments(scene.tables[0])
    operation = scene.route.operator.describe(args)[1]
    assert isinstance(operation, Attention)
    trial = Trial(scene.workload.name, kind_of(operation), provider)
    calls = [functools.partial(_call, scene, scene.arguments(table)) for table in scene.tables]
    on_legacy = provider == "legacy"
    # The scene's caches are finite, and a saved order still passes over a leaky provider for callers whose are not.
    with policy(providers=[] if on_legacy else [provider], fallback=True, finite_cache=True, check=False):
        decision = scene.route.dispatcher.resolve(args)[0].decision
        if decision.route == "legacy" and not on_legacy:
            trial.skipped = ", ".join(dict.fromkeys(reason.code for reason in decision.reasons))
            return trial
        try:
            trial.error = scene.error_of(calls[0])
        except ProviderRefusedError as error:
            trial.skipped = str(error)
            return trial
        trial.wrong = trial.error > scene.tolerance
        if not trial.wrong:
            trial.eager_us = eager_time(calls, scene.q.device.type)
            if scene.q.is_cuda and not any(cost.code == "host-sync" for cost in decision.costs):
                trial.graph_us = graph_time(calls)
    return trial


def winning_orders(trials: Sequence[Trial], by_graph: bool) -> dict[str, list[str]]:
    """For each kind of call, the providers by their geometric mean distance from each workload's best time.

    A provider that gave a wrong answer anywhere is left out.
    """
    barred = {trial.provider for trial in trials if trial.wrong} | {"legacy"}
    times = [
        (trial, time)
        for trial in trials
        if (time := trial.graph_us if by_graph else trial.eager_us) and trial.provider not in barred
    ]
    ratios: dict[str, dict[str, list[float]]] = {}
    for trial, time in times:
        best = min(other_time for other, other_time in times if other.workload == trial.workload)
        ratios.setdefault(trial.kind, {}).setdefault(trial.provider, []).append(time / best)
    return {
        kind: [name for _, name in sorted((statistics.geometric_mean(each), name) for name, each in of.items())]
        for kind, of in ratios.items()
    }
