"""Run one case on one provider, and judge it."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from infinishim.canonical.conformance.inputs import Case, Inputs
from infinishim.canonical.conformance.placing import Placed
from infinishim.canonical.conformance.watching import POOL_COPY, watch
from infinishim.canonical.providers import Provider
from infinishim.canonical.selection import select
from infinishim.core import policy
from infinishim.core.errors import ProviderRefusedError
from infinishim.core.platform import CPU, Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import Runner
from infinishim.dispatch import detect
from infinishim.dispatch.dispatcher import Choice

_TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-4}
"""Absolute plus relative, by the dtype of q: about four roundings at half precision."""


class Result(NamedTuple):
    outcome: Literal["pass", "FAIL", "refused", "skipped"]
    notes: str = ""
    error: float | None = None
    """The largest difference from the reference."""
    page_size: int | None = None


def check(provider: Provider, case: Case, device: str) -> Result:
    """The outcome of a case on a registered provider. Whatever the provider raises is part of the outcome."""
    settings = policy.scoped(providers=(provider.name,), finite_cache=not case.nan, target=None)
    try:
        with settings, torch.no_grad(), _as_current(device):
            return _check(provider, case, device)
    except ProviderRefusedError as error:
        return Result("refused", f"[run-time-refusal] {_first_line(error)}")
    except Exception as error:
        return Result("FAIL", f"raised {type(error).__name__}: {_first_line(error)}")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _as_current(device: str) -> contextlib.AbstractContextManager[object]:
    parsed = torch.device(device)
    select_device = getattr(getattr(torch, parsed.type, None), "device", None)
    return contextlib.nullcontext() if select_device is None else select_device(parsed)


def _check(provider: Provider, case: Case, device: str) -> Result:
    platform = detect.platform_of(device)
    objections = []
    for page_size in case.page_sizes:
        inputs = case.build(page_size, seed=0)
        try:
            placed = Placed(inputs, device)
        except (RuntimeError, MemoryError) as error:
            return Result("skipped", f"the device cannot hold the inputs: {_first_line(error)}")
        if provider.implementation_of(placed.operation) is None:
            return Result("skipped", "the provider does not have this operation")
        choice, refusals = select(placed.operation, platform, policy.current(), {})
        if choice is not None:
            result = _run(choice, case, page_size, inputs, placed, platform)
            return result._replace(page_size=page_size if placed.tensors.keys() & {"table", "slots"} else None)
        objections.append(refusals[provider.name])
        if all(reason.code != "block-size" for reason in objections[-1]):
            break
        del placed
    return Result("refused", "; ".join({reason.code: str(reason) for reason in min(objections, key=len)}.values()))


def _declared(costs: Sequence[Reason]) -> list[str]:
    """Owning up to some small copy does not cover one of the pool: that cost must name the cache."""
    codes = sorted({cost.code for cost in costs})
    names_cache = any(cost.code == "copy" and re.search(r"\b[kv]\b", cost.message) for cost in costs)
    return [*codes, POOL_COPY] if names_cache else codes


def _run(choice: Choice, case: Case, page_size: int, inputs: Inputs, placed: Placed, platform: Platform) -> Result:
    declared = _declared(choice.decision.costs)
    notes = [f"declares {', '.join(declared)}"] if declared else []
    run = choice.prepare()
    # The first call may compile. It gets other values, so that a provider that keeps any is found out.
    other = case.build(page_size, seed=1)
    placed.load(other)
    run(placed.args)
    placed.load(inputs)
    seen = watch(lambda: run(placed.args), placed.tensors, platform)
    problems = [f"undeclared {code}: {evidence}" for code, evidence in seen.items() if code not in declared]

    expected = _reference(inputs)
    problems += _differences(expected, inputs, placed, _TOLERANCE[case.dtype])
    if case.replayed and not problems and "host-sync" not in declared and placed.args[0].is_cuda:
        _replay(run, other, inputs, placed)
        wrong = _differences(expected, inputs, placed, _TOLERANCE[case.dtype])
        problems += [f"after a graph replay, {problem}" for problem in wrong]
        notes.append("replays in a graph")
    error = max(_distance(placed.read(name), expected[name]).max().item() for name in inputs.outputs)
    return Result("FAIL" if problems else "pass", "; ".join(problems or notes), error)


def _replay(run: Runner, captured: Inputs, replayed: Inputs, placed: Placed) -> None:
    placed.load(captured)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run(placed.args)
    placed.load(replayed)
    graph.replay()
    torch.cuda.synchronize()


def _reference(inputs: Inputs) -> dict[str, Tensor]:
    """Every tensor as it should be after the call. On the host, so in float64 whatever the device has."""
    tensors = {name: tensor.clone() if name in inputs.outputs else tensor for name, tensor in inputs.tensors.items()}
    run = inputs.operation(tensors).prepare_reference(CPU)
    if run is None:
        raise TypeError("the case's operation has no reference")
    run(tuple(tensors.values()))
    return tensors


def _same(actual: Tensor, expected: Tensor) -> Tensor:
    return (actual == expected) | (actual.isnan() & expected.isnan())


def _distance(actual: Tensor, expected: Tensor) -> Tensor:
    """Zero where both are NaN, which marks what must stay unwritten, and infinite where only one is."""
    distance = (actual.double() - expected.double()).abs().nan_to_num(torch.inf, torch.inf)
    return distance.masked_fill(_same(actual, expected), 0)


def _differences(expected: dict[str, Tensor], inputs: Inputs, placed: Placed, tolerance: float) -> Iterator[str]:
    for name, wanted in expected.items():
        actual = placed.read(name)
        if torch.equal(actual, wanted):
            continue
        if name in ("out", "lse"):
            wrong = _distance(actual, wanted) > tolerance * (1 + wanted.double().nan_to_num(0, 0, 0).abs())
        else:
            wrong = ~_same(actual, wanted)
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            what = "differs from the reference" if name in inputs.outputs else "is an input, and was changed"
            yield f"{name} {what}: {float(actual[at]):.4g} for {float(wanted[at]):.4g} at {list(at)}"
    for name in placed.overrun():
        yield f"memory beside {name} was written"
