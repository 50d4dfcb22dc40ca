"""Start the user's program in a process that holds nothing of this command's."""

import contextlib
import importlib.machinery
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from typing import NoReturn

_PR_SET_PDEATHSIG = 1


def _is_importable(module: str) -> bool:
    """Judged by its top package alone, since finding a submodule would already run the program's code."""
    top = module.partition(".")[0]
    if not top or top in sys.modules:
        return bool(top)
    return bool(importlib.machinery.PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top))


def _is_binary(path: str) -> bool:
    if not os.path.isfile(path) or zipfile.is_zipfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"\x7fELF"


def _python() -> list[str]:
    """This interpreter with its options, less those under which it would not install the shim."""
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [sys.executable, *(option for option in options if option not in ("-I", "-E", "-S"))]


def command_line(words: Sequence[str], native: bool) -> list[str]:
    """From `script.py ARG...`, `-m module ARG...` or, if `native`, any command."""
    first, *arguments = words
    if first.startswith("-m"):
        module = first[2:] or (arguments[0] if arguments else "")
        if not _is_importable(module):
            raise ValueError(f"-m names {module!r}; needs a module that Python can import from here")
    elif first.startswith("-"):
        raise ValueError(f"{first} is not an option; needs a script, or -m and a module, after the options")
    elif native and not first.endswith(".py") and (found := shutil.which(first) or shutil.which(f"./{first}")):
        return [found, *arguments]
    elif not os.path.exists(first):
        kind, needed = ("program", "an executable, a Python file") if native else ("script", "a Python file")
        raise ValueError(f"{kind} {first} does not exist; needs {needed}, or -m and a module")
    elif _is_binary(first):
        raise ValueError(f"{first} is a native program; needs {'permission to execute' if native else '--native'}")
    return [*_python(), *words]


def become(command: Sequence[str], environment: dict[str, str]) -> NoReturn:
    """Give this process over to `command`, which so has the id, the signals and the streams that it would have had."""
    os.execve(command[0], list(command), environment)


def supervise(command: Sequence[str], environment: dict[str, str]) -> int:
    """Run `command` to its end, handing on the signals sent to this process. Returns its code, or minus its signal."""
    if sys.platform != "linux":
        return subprocess.call(command, env=environment)
    import ctypes

    prctl = ctypes.CDLL(None).prctl
    relayed = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*relayed, signal.SIGCHLD})

    def in_child() -> None:
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))  # the one signal that cannot be handed on
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=in_child)
        while child.poll() is None:
            # With a limit, because a thread that a library started earlier may take the child's signal.
            sent = signal.sigtimedwait({*relayed, signal.SIGCHLD}, 1)
            if sent and sent.si_signo in relayed and sent.si_pid != child.pid:
                is_keystroke = sent.si_code > 0 and sent.si_signo != signal.SIGHUP  # which the child got too
                if not is_keystroke:
                    child.send_signal(sent.si_signo)
        while signal.sigtimedwait(relayed, 0):  # these were meant for the child
            pass
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return child.returncode


def end_as(code: int) -> NoReturn:
    """End as the program did, so that a shell or a scheduler can tell a signal from a failure."""
    if code < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the program's
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code if code >= 0 else 128 - code)
