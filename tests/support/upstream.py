"""What the simulators of upstream's packages share, and how a test gets them on its path."""

import contextlib
import sys
from pathlib import Path

import torch

from .reference import attend

INFINIOPS = str(Path(__file__).parent / "simulated_infiniops")
INFINICORE = str(Path(__file__).parent / "simulated_infinicore")


class Aborted(BaseException):
    """Upstream would have ended the process."""


def decode(q, k_cache, v_cache, table, lens, scale):
    rows = []
    for query, pages, length in zip(q, table.long(), lens.tolist(), strict=True):
        keys, values = (cache[pages].transpose(1, 2).flatten(0, 1)[:length] for cache in (k_cache, v_cache))
        rows.append(attend(query[None], keys, values, scale=scale)[0])
    return torch.cat(rows)


def _take_modules():
    names = [name for name in sys.modules if name.partition(".")[0] in ("infini", "infinicore")]
    return {name: sys.modules.pop(name) for name in names}


@contextlib.contextmanager
def importable(*folders):
    """Within it, upstream's names resolve afresh, and to the packages in `folders` alone."""
    modules, path = _take_modules(), sys.path[:]
    sys.path[:0] = map(str, folders)
    try:
        yield
    finally:
        _take_modules()
        sys.modules.update(modules)
        sys.path[:] = path
