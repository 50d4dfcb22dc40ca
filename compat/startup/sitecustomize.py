"""Runs as a child process starts, in whichever Python 3 that is: it may be old, and may lack infinishim."""

import importlib
import os
import sys


def _run_the_hidden_sitecustomize() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


def _install() -> None:
    try:
        from infinishim.compat import install
    except ImportError:
        return
    install(flash_attn=os.environ.get("INFINISHIM_FLASH_ATTN") == "1")


if __name__ == "sitecustomize":
    try:
        _run_the_hidden_sitecustomize()
    finally:
        _install()
