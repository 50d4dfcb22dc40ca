"""A call as upstream's canonical `infini.ops` functions spell it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from infinishim.core.operation import Operation
from infinishim.core.platform import Platform
from infinishim.core.specs import TensorSpec
from infinishim.core.views import Arguments, Runner


class Derived(NamedTuple):
    """A tensor argument that is no view of the caller's."""

    spec: TensorSpec
    make: Callable[[Arguments], Any]


@dataclass
class OpsCall(Operation):
    """`infini.ops.<name>(*arguments)`, which does the work of `meaning`.

    An argument is a `TensorSpec`, a `LiveValue`, a `Derived` tensor or a constant.
    """

    name: str
    arguments: tuple[Any, ...]
    meaning: Operation

    def prepare_torch(self, platform: Platform) -> Runner:
        return self.meaning.prepare_torch(platform)


def unread(like: TensorSpec, shape: tuple[int, ...], dtype: str) -> Derived:
    """A tensor that upstream requires, and whose contents nobody uses. All the calls of a plan share it."""
    element = getattr(torch, dtype)
    strides = torch.empty(shape, device="meta").stride()
    once = functools.cache(lambda: torch.empty(shape, dtype=element, device=like.device))
    return Derived(TensorSpec("scratch", -1, shape, strides, dtype, element.itemsize, like.device), lambda _: once())
