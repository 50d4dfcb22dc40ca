"""Recognise a repeat of the previous call in a third of the time that building its key would take.

torch.compile's guards compare a tensor's type, dtype, device, shape, strides and autograd flag in C++. They are
private to torch, so they are used only after they have passed a trial, and the key is always there behind them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from infinishim.core.policy import current
from infinishim.core.signature import Parameter
from infinishim.core.specs import ALIGNMENT
from infinishim.core.views import Arguments
from infinishim.dispatch.plan import Plan, never

Guard = Callable[[Arguments], bool]


def _tensor_guard(*tensors: torch.Tensor) -> Callable[..., bool]:
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],
        dynamic_dims_strides=[list(tensor.stride()) for tensor in tensors],
    ).check


@functools.cache
def _torch_guards_work() -> bool:
    def sample(*shape: int, dtype: torch.dtype = torch.float32, device: str = "cpu") -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    try:
        check = _tensor_guard(sample(2, 2))
        others = (
            sample(3, 2), sample(2, 2, 1), sample(2, 2).t(), sample(2, 2, dtype=torch.int32),
            sample(2, 2, device="meta"), sample(2, 2).requires_grad_(), None,
        )  # fmt: skip
        return check(sample(2, 2)) is True and not any(check(other) for other in others)
    except Exception:
        return False


@functools.lru_cache(maxsize=1024)
def _compiled(source: str) -> Any:
    return compile(source, "<infinishim guard>", "exec")


def guard_for(parameters: Sequence[Parameter], plan: Plan, args: Arguments) -> Guard:
    """A test that passes only for arguments that have `plan`'s key, as `args` do, and that cannot overlap.

    It is generated for the reason that `dispatch.keys` gives.
    """
    specs = plan.call.tensors
    if any(args[spec.position].requires_grad for spec in specs) or not _torch_guards_work():
        return never
    check = _tensor_guard(*(args[spec.position] for spec in specs))
    scope: dict[str, Any] = {"check": check, "current": current, "policy": plan.policy}
    tests = [f"check({', '.join(f'a{spec.position}' for spec in specs)})", "current() is policy"]
    for at, (parameter, value) in enumerate(zip(parameters, args, strict=True)):
        if value is None:
            tests.append(f"a{at} is None")
        elif parameter.kind == "tensor":
            tests.append(f"(p{at} := a{at}.data_ptr()) % {ALIGNMENT} == {plan.call.values[at].misalignment}")
        else:
            scope[f"type{at}"] = type(value)
            tests.append(f"type(a{at}) is type{at}")
            if "live" not in parameter.marks:
                scope[f"value{at}"] = tuple(value) if parameter.kind == "ints" else value
                tests.append(f"tuple(a{at}) == value{at}" if parameter.kind == "ints" else f"a{at} == value{at}")
    for number, (output, other, low, high) in enumerate(plan.hazards):
        scope[f"low{number}"], scope[f"high{number}"] = low, high
        tests.append(f"not low{number} < p{output} - p{other} < high{number}")
    source = f"""
def guard(args):
    {", ".join(f"a{at}" for at in range(len(args)))}, = args
    return {" and ".join(tests)}
"""
    exec(_compiled(source), scope)
    return scope["guard"]
