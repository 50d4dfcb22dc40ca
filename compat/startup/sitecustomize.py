"""Runs as a child process starts, in whichever Python 3 that is: it may be old, and may lack infinishim."""

import os
import sys


def _run_the_hidden_sitecustomize() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


def _install() -> None:
    try:
        from infinishim.compat import install
        from infinishim.compat.summarising import summarise_at_exit
        from infinishim.core.imported import watch_imports
    except ImportError:
        return
    install(flash_attn=os.environ.get("INFINISHIM_FLASH_ATTN") == "1")
    if os.environ.get("INFINISHIM_LEDGER"):
        watch_imports()
    summarise_at_exit()


def _give_way_to_the_program() -> None:
    """Forget the modules that only we loaded, if the program has its own of those names. Ours keep what they hold."""
    script = (getattr(sys, "argv", None) or [""])[0]
    folders = [script, os.path.dirname(os.path.realpath(script))] if os.path.exists(script) else ["."]
    for name in set(sys.modules) - _PYTHONS_OWN:
        top = name.partition(".")[0]
        paths = [os.path.join(folder, top + end) for folder in folders for end in (".py", "/__init__.py")]
        if top != "infinishim" and any(map(os.path.isfile, paths)):
            del sys.modules[name]


if __name__ == "sitecustomize":
    try:
        _run_the_hidden_sitecustomize()
    finally:
        _PYTHONS_OWN = set(sys.modules)
        _install()
        _give_way_to_the_program()
