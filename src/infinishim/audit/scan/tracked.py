"""Ask git which files it tracks, since no ignore rule applies to those."""

import os
import subprocess


def tracked_under(folder: str) -> set[str] | None:
    """The tracked files and submodules below `folder`, and the folders that hold them. None if git cannot say."""
    # A checkout's configuration may name a program as its monitor, and a hook's variables another repository.
    command = ["git", "-c", "core.fsmonitor=false", "ls-files", "-z"]
    local = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    variables = {name: value for name, value in os.environ.items() if name not in local}
    try:
        listing = subprocess.run(command, cwd=folder, env=variables, capture_output=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    found = {folder}
    for name in filter(None, os.fsdecode(listing).split("\0")):
        path = os.path.normpath(os.path.join(folder, name))
        while path not in found:
            found.add(path)
            path = os.path.dirname(path)
    return found
