"""The call site of an operator that torch.compile is tracing. Imported only then, as Dynamo is slow to load."""

import os
import traceback

import torch
from torch._guards import TracingContext

_FOLDERS = (os.path.realpath(os.path.join(os.path.dirname(__file__), "..", name)) for name in ("compat", "routing"))
_NOT_THE_CALLER = tuple(folder + os.sep for folder in (*_FOLDERS, os.path.realpath(os.path.dirname(torch.__file__))))


@torch.compiler.assume_constant_result
def traced_site() -> str:
    """The caller's line as "path:line". Dynamo runs this while it traces, and keeps the answer in the graph."""
    for frame in reversed(TracingContext.extract_stack() or traceback.extract_stack()):
        if not os.path.realpath(frame.filename).startswith(_NOT_THE_CALLER):
            return f"{frame.filename}:{frame.lineno or 0}"
    return "<compiled>:0"
