"""The call site of an operator that torch.compile is tracing. Imported only then, as Dynamo is slow to load."""

import os
import traceback

import torch
from torch._guards import TracingContext

_ROUTING = os.path.dirname(os.path.realpath(__file__))
_FOLDERS = (_ROUTING, os.path.join(_ROUTING, "..", "compat"), os.path.dirname(torch.__file__))
_NOT_THE_CALLER = tuple(os.path.realpath(folder) + os.sep for folder in _FOLDERS)


@torch.compiler.assume_constant_result
def traced_site() -> str:
    """The caller's line as "path:line". Dynamo runs this while it traces, and keeps the answer in the graph."""
    for frame in reversed(TracingContext.extract_stack() or traceback.extract_stack()):
        if not os.path.realpath(frame.filename).startswith(_NOT_THE_CALLER):
            return f"{frame.filename}:{frame.lineno or 0}"
    return "<compiled>:0"
