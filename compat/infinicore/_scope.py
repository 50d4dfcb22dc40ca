"""What the stand-in says when asked for a part of InfiniCore that it does not have."""

from collections.abc import Callable
from typing import NoReturn


def out_of_scope(module: str) -> Callable[[str], NoReturn]:
    """The `__getattr__` for the stand-in of upstream's `module`."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(
            f"{module}.{name} is outside the scope of infinishim, which stands in for InfiniCore's tensors, its "
            "attention, cache, rope, sampling and linear-attention operators, and the layers of a Llama. "
            "Install InfiniCore for the rest."
        )

    return refuse
