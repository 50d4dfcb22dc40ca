"""Keep the text that a project's modules had when they were imported, since they may be edited while they run.

This loads before the user's program, so it imports nothing that could hide a module of theirs.
"""

import os
import sys
from importlib.machinery import PathFinder
from types import ModuleType

TEXTS: dict[str, bytes] = {}
"""By absolute path. Python's own modules and installed ones are left out."""

_STANDARD = os.path.join(os.path.dirname(os.__file__), "")
_OURS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")


def _is_library(path: str) -> bool:
    return path.startswith((_STANDARD, _OURS)) or "site-packages" in path or "dist-packages" in path


def _keep(path: object) -> None:
    if isinstance(path, str) and path.endswith(".py") and not _is_library(path) and os.path.isfile(path):
        try:
            with open(path, "rb") as file:
                TEXTS[os.path.abspath(path)] = file.read()
        except OSError:
            pass


class _Onlooker:
    """A `sys.meta_path` entry that finds nothing."""

    @staticmethod
    def find_spec(name: str, path: "list[str] | None" = None, target: ModuleType | None = None) -> None:
        if path is None or not all(_is_library(str(folder)) for folder in path):
            _keep(getattr(PathFinder.find_spec(name, path), "origin", None))


def watch_imports() -> None:
    """Keep the text of the modules that are loaded, and from now on of each as it is imported. Idempotent."""
    if _Onlooker not in sys.meta_path:
        for module in list(sys.modules.values()):
            if type(module) is ModuleType:  # a lazy one would load
                _keep(vars(module).get("__file__"))
        _keep((getattr(sys, "argv", None) or [None])[0])  # the script, which at start-up is no module yet
        sys.meta_path.insert(0, _Onlooker)  # type: ignore[arg-type]
