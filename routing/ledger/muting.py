"""Keep `run --native` from counting a call again in C++, when it has been counted in Python."""

import functools
import os
from collections.abc import Callable
from typing import Any

from infinishim.routing.catalogue import OPS, Entry

RECORDER_VARIABLE = "_INFINISHIM_RECORDER"
"""Under `run --native`: how the paths of the recorder's files begin."""


def muted(function: Callable[..., Any], entry: Entry) -> Callable[..., Any]:
    """Upstream's `function`, during which the recorder takes this thread to be inside that operator already."""
    if RECORDER_VARIABLE not in os.environ:
        return function
    import ctypes

    within = getattr(ctypes.PyDLL(None), "infinishim_within", None)
    if within is None:
        return function
    layer = 2 if entry.module == OPS else 1  # `Layer` in recorder.cc

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        before = within(layer)
        try:
            return function(*args, **kwargs)
        finally:
            within(before)

    return call
