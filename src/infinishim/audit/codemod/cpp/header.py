"""The one header of helpers that rewritten calls share, and where it stands in the user's tree."""

import os
from importlib import resources
from pathlib import Path

from infinishim.audit.codemod.fixer import decline
from infinishim.audit.model import Audit, shown

NAME = "canonical_ops.h"
NAMESPACE = "canonical_ops::"


def contents() -> str:
    return resources.files("infinishim.audit.codemod.cpp").joinpath(NAME).read_text(encoding="utf-8")


class Header:
    """An earlier run's, if the tree has one. A new one goes in the folder that holds every deprecated C++ call."""

    def __init__(self, audit: Audit) -> None:
        files = [site for site in audit.sites if site.file and not site.file.is_python]
        folders = [os.path.dirname(site.path) for site in files if site.entry.kind == "deprecated"]
        home = Path(os.path.commonpath(folders or [audit.root]))
        above = [folder / NAME for folder in (home, *home.parents) if folder.is_relative_to(audit.anchor)]
        known = [*above, *(Path(path) for path in audit.scan.paths if os.path.basename(path) == NAME)]
        ours = next((path for path in known if path.is_file() and _is_ours(path)), None)
        self.path = str(ours or home / NAME)
        self.is_new = ours is None
        self._root = audit.root

    def spelled_in(self, path: str) -> str:
        """For an `#include` in that file, so that no build needs another search path."""
        if self.is_new and os.path.lexists(self.path):
            message = f"{shown(self.path, self._root)} is another file; needs that name for its helpers"
            raise decline("name-taken", message, "rename that file")
        return '"{}"'.format(os.path.relpath(self.path, os.path.dirname(path)).replace(os.sep, "/"))


def _is_ours(path: Path) -> bool:
    return os.access(path, os.R_OK) and b"namespace canonical_ops" in path.read_bytes()
