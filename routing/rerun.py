"""Run a reproducer again."""

import os

import torch

from infinishim.core.errors import ProviderRefusedError
from infinishim.dispatch.arguments import normalise
from infinishim.dispatch.comparing.compact_copy import duplicate
from infinishim.dispatch.comparing.verdict import Verdict, compare
from infinishim.dispatch.detect import default_device
from infinishim.dispatch.plan import Plan
from infinishim.routing.operators import route_named
from infinishim.routing.settings import policy
from infinishim.routing.verification import reproducers
from infinishim.routing.verification.shadow import independent_path


def rerun(path: str | os.PathLike[str], provider: str | None, device: str | None) -> tuple[Plan, Verdict]:
    """Compare the saved call on its provider, or on `provider`, with an independent implementation."""
    saved = reproducers.load(path)
    route = route_named(saved.operator)
    names = [parameter.name for parameter in route.operator.parameters]
    if list(saved.arguments) != names:
        raise ValueError(f"{path} has the arguments {list(saved.arguments)}; {saved.operator} needs {names}")
    if device is None:
        device = default_device() if default_device().startswith(saved.device_type) else "cpu"
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device is {device!r} ({error}); needs one that torch can use here") from None
    args = duplicate(normalise(route.operator.parameters, list(saved.arguments.values())), device)
    expected = duplicate(args)
    name = provider or saved.provider or "legacy"
    on_legacy = name == "legacy"
    with policy(providers=[] if on_legacy else [name], fallback=on_legacy, finite_cache=saved.finite_cache):
        plan, ready = route.dispatcher.resolve(args)
    try:
        plan.run(ready)
    except ProviderRefusedError as error:
        raise ValueError(f"{name} refuses this call ({error}); needs another provider") from None
    independent = independent_path(route.operator, route.chooser.upstream, plan.decision, expected)
    if independent is None:
        raise ValueError(f"{saved.operator} has no other implementation here; needs another provider or device")
    independent(expected)
    return plan, compare(route.operator.parameters, plan.call, args.__getitem__, expected)
