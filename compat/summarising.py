"""What `infinishim run` does inside the program's process. It imports no module that Python has not."""

import atexit
import os
import sys

VARIABLE = "_INFINISHIM_PROGRAM"
"""The id of the process that prints the summary as it exits."""

_SUMMARISE = "import sys; sys.path[:] = filter(None, sys.path); from infinishim.cli.ending import main; main()"


def _own_counts() -> tuple[str, bytes]:
    """This process's ledger: its path, and all that it would hold."""
    counting = sys.modules.get("infinishim.routing.ledger.counting")
    if counting is None or not hasattr(counting, "LEDGER"):
        return "", b""
    return counting.LEDGER.path or "", counting.encoded(counting.LEDGER.lines())


def summarise_at_exit() -> None:
    """Exit handlers run last to first, so the program's own threads, workers and handlers have made their calls."""
    if os.environ.get(VARIABLE) != str(os.getpid()):
        return
    leader, home, python, environment = os.getpid(), os.getcwd(), sys.executable, dict(os.environ)

    def summarise() -> None:
        if os.getpid() != leader:
            return
        for tidy in (lambda: sys.stdout.flush(), lambda: sys.stderr.flush(), lambda: os.chdir(home)):
            try:  # noqa: SIM105
                tidy()
            except (OSError, ValueError, AttributeError):  # the program closed, dropped or removed it
                pass
        path, counts = _own_counts()
        command = [python, "-c", _SUMMARISE, environment["INFINISHIM_LEDGER"], environment["_INFINISHIM_RUN"], path]
        reader, writer = os.pipe()
        try:
            child = os.posix_spawn(python, command, environment, file_actions=[(os.POSIX_SPAWN_DUP2, reader, 0)])
            os.close(reader)
            with open(writer, "wb") as pipe:
                pipe.write(counts)
            os.waitpid(child, 0)
        except (BrokenPipeError, ChildProcessError):  # it was interrupted, or the program reaps its children itself
            pass

    atexit.register(summarise)
