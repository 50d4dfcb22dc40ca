"""Recognise folders that hold other people's code, or copies of the project's."""

import contextlib
import os
from collections.abc import Collection

from infinishim.audit.scan.languages import CPP, PYTHON
from infinishim.audit.scan.source import UnreadableError, decode, read_bytes

_BY_CONTENT = {"pyvenv.cfg": "a virtual environment", "conda-meta": "a conda environment"}
_BY_NAME = {
    **dict.fromkeys(
        ("site-packages", "dist-packages", "__pypackages__", ".eggs", "node_modules"), "a folder of installed packages"
    ),
    ".ipynb_checkpoints": "a folder of Jupyter's backups",
}

SHARED = "a virtual environment, with other code beside it"


def _is_code(folder: str, name: str) -> bool:
    is_a_project = name in ("pyproject.toml", "setup.cfg") or name.lower().endswith((*PYTHON, *CPP, ".ipynb"))
    return is_a_project or os.path.isfile(os.path.join(folder, name, "__init__.py"))


def environment(folder: str, names: Collection[str]) -> str | None:
    """What a folder with these entries is, if it is no part of the project."""
    if "pyvenv.cfg" in names and any(_is_code(folder, name) for name in names):
        return SHARED
    by_content = (what for name, what in _BY_CONTENT.items() if name in names)
    return next(by_content, _BY_NAME.get(os.path.basename(folder)))


def installed(folder: str, names: Collection[str]) -> set[str]:
    """The entries that `pip install --target` put here, perhaps beside the project's own."""
    owned: set[str] = set()
    for name in names:
        if name.endswith(".dist-info"):
            with contextlib.suppress(UnreadableError):
                rows = decode(read_bytes(os.path.join(folder, name, "RECORD"))).text.splitlines()
                owned.update(row.partition(",")[0].partition("/")[0] for row in rows)
    return owned.intersection(names)
