"""Ask the installed InfiniOps which operators its build has. In another process, as a vendor's build may crash."""

import importlib.machinery
import json
import os
import subprocess
import sys
from collections.abc import Sequence

_PATIENCE_S = 60
_ASK = """
import json, sys
sys.path[:] = json.loads(sys.argv[1])
try:
    import infini.ops
except ImportError:
    import torch, infini.ops  # a build with torch's operators needs its libraries loaded first
print("\\n" + json.dumps([name for name in sys.argv[2:] if not hasattr(infini.ops, name)]))
"""


def lacking(names: Sequence[str]) -> list[str]:
    """Notices on those of these canonical operators that the installed `infini.ops` lacks; none without one."""
    path = [entry for entry in sys.path[1:] if entry] if sys.path[:1] in ([""], [os.getcwd()]) else sys.path
    package = importlib.machinery.PathFinder.find_spec("infini", path)
    places = package.submodule_search_locations if package else None
    found = importlib.machinery.PathFinder.find_spec("ops", list(places)) if places else None
    if not names or found is None or found.origin is None:
        return []
    try:
        command = [sys.executable, "-B", "-c", _ASK, json.dumps(path), *names]
        asked = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_PATIENCE_S)
        if asked.returncode:
            raise ValueError(asked.stderr.strip().rpartition("\n")[2] or f"exit code {asked.returncode}")
        missing = json.loads(asked.stdout.strip().rpartition("\n")[2])
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return [f"the installed infini.ops ({found.origin}) did not say which operators it has: {error}"]
    if not missing:
        return []
    return [
        f"the installed infini.ops ({found.origin}) lacks {', '.join(missing)}. Calls to what it lacks raise "
        "AttributeError, unless the program runs under `infinishim run` or install(), which supply them"
    ]
