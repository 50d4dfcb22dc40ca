"""Reach child Python processes, through a `sitecustomize` module at the front of their `PYTHONPATH`."""

import os

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_FLASH_ATTN = "INFINISHIM_FLASH_ATTN"


def _search_path() -> list[str]:
    value = os.environ.get("PYTHONPATH")
    return value.split(os.pathsep) if value else []


def install_in_children(*, flash_attn: bool = False) -> None:
    """Have every Python process that inherits this environment call `install()` as it starts. Idempotent."""
    others = [folder for folder in _search_path() if folder != _STARTUP]
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *others])
    if flash_attn:
        os.environ[_FLASH_ATTN] = "1"


def uninstall_in_children() -> None:
    os.environ.pop(_FLASH_ATTN, None)
    folders = _search_path()
    if folders == [_STARTUP]:
        del os.environ["PYTHONPATH"]
    elif _STARTUP in folders:
        os.environ["PYTHONPATH"] = os.pathsep.join(folder for folder in folders if folder != _STARTUP)
