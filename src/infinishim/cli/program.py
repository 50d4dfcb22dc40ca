"""Start a script or a module in this process, as `python` would."""

import builtins
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import types
import zipfile
from collections.abc import Callable, Sequence


def _is_importable(module: str) -> bool:
    """Judged by its top package alone, since finding a submodule would already run the program's code."""
    top = module.partition(".")[0]
    return bool(top) and (top in sys.modules or importlib.util.find_spec(top) is not None)


def _search_first(folder: str, always: bool = False) -> None:
    """Put `folder` in place of the one that Python added for this command. Under a safe path it added none."""
    if not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated):
        sys.path[0] = folder
    elif always:
        sys.path.insert(0, folder)


def program_starter(words: Sequence[str]) -> Callable[[], None]:
    """From `script.py ARG...` or `-m module ARG...`, a function that runs it and exits with its code."""
    first, *arguments = words
    as_module = first.startswith("-m")
    if as_module:
        target = first[2:] or (arguments.pop(0) if arguments else "")
        _search_first(os.getcwd())
        if not _is_importable(target):
            raise ValueError(f"-m names {target!r}; needs a module that Python can import from here")
    elif first.startswith("-"):
        raise ValueError(f"{first} is not an option; needs a script, or -m and a module, after the options")
    elif not os.path.exists(first):
        raise ValueError(f"script {first} does not exist; needs a Python file, or -m and a module")
    else:
        target = first
        _search_first(os.path.dirname(os.path.realpath(first)))

    def start() -> None:
        sys.argv = [target, *arguments]
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        vars(main).update(__annotations__={}, __builtins__=builtins)
        try:
            if as_module:
                runpy._run_module_as_main(target)  # type: ignore[attr-defined]
            else:
                _run_as_main(target)
        except SystemExit:
            raise
        except BaseException as error:
            sys.excepthook(type(error), error.with_traceback(_programs_part(error)), error.__traceback__)
            sys.excepthook = lambda *shown: None
            raise  # for Python's own way of ending: 1, or by SIGINT after an interrupt

    return start


def _run_as_main(script: str) -> None:
    """Unlike `runpy.run_path`, this leaves `__main__` in place for threads and workers that outlive its last line."""
    path = os.path.abspath(script)
    if os.path.isdir(path) or zipfile.is_zipfile(path):
        _search_first(path, always=True)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    scope = vars(sys.modules["__main__"])
    scope.update(__file__=path, __loader__=loader, __cached__=None)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), scope)


def _programs_part(error: BaseException) -> types.TracebackType | None:
    """The traceback without the frames that started the program."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    return frames
