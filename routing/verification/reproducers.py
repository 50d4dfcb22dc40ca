"""Files that hold the compact copy of one call, for `infinishim replay`. Loading one runs no code from it."""

import io
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from infinishim.core.views import Arguments
from infinishim.core.writing import write_file
from infinishim.dispatch.comparing.compact_copy import duplicate
from infinishim.dispatch.plan import Plan

FORMAT = "infinishim-reproducer"
VERSION = 1


class Reproducer(NamedTuple):
    operator: str
    provider: str | None
    """None for the legacy route."""
    device_type: str
    finite_cache: bool
    arguments: dict[str, Any]
    """As they were before the call."""


def save(folder: str, plan: Plan, args: Arguments) -> Path:
    call = plan.call
    arguments = dict(zip(call.names, duplicate(args, "cpu"), strict=True))
    contents = Reproducer(
        call.operator, plan.decision.provider, call.platform.device_type, plan.policy.finite_cache, arguments
    )
    path = Path(folder, f"{call.operator.rpartition('.')[2]}-{os.urandom(4).hex()}.pt")
    saved = io.BytesIO()
    torch.save({"format": FORMAT, "version": VERSION, **contents._asdict()}, saved)
    write_file(path, saved.getvalue())
    return path


def load(path: str | os.PathLike[str]) -> Reproducer:
    """Read a reproducer, or raise `ValueError` saying what is wrong with it."""
    needed = "needs a file that shadow verification saved"
    try:
        data = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise ValueError(f"{path} cannot be read ({error.strerror or error}); {needed}") from None
    except Exception:
        raise ValueError(f"{path} holds something other than tensors and plain values; {needed}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f"{path} is not a reproducer; {needed}")
    if data.get("version") != VERSION:
        raise ValueError(f"{path} has version {data.get('version')!r}; this release reads {VERSION}")
    for key, kind in Reproducer.__annotations__.items():
        if key not in data or not isinstance(data[key], dict if key == "arguments" else kind):
            raise ValueError(f"{path} has no valid {key}; {needed}")
    return Reproducer(*(data[key] for key in Reproducer._fields))
