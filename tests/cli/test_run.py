"""`infinishim run`, as a real process."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from infinishim.routing.ledger.records import read_ledgers, source_digest

LEGACY_PROGRAM = """
import multiprocessing, sys
import infini.ops, torch

def decode(index_dtype):
    q, cache = torch.ones(1, 2, 8), torch.ones(1, 1, 4, 8)
    table, lens = torch.zeros(1, 1, dtype=index_dtype), torch.ones(1, dtype=index_dtype)
    infini.ops.paged_attention_infinilm(q, cache, cache, table, lens, None, 1.0, torch.empty_like(q))

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=decode, args=(torch.int64,))
    child.start()
    decode(torch.int64)
    child.join()
    sys.exit(7)
"""

UNRULY_PROGRAM = """
import atexit, multiprocessing, time
open(__file__, "a").write("edited = True")
import flash_attn, infini.ops, torch
from infinishim.core.policy import current

def serve(is_done):
    for _ in range(15):
        infini.ops.relu_infinilm(torch.ones(1), torch.ones(1))
    is_done.set()
    time.sleep(100)

context = multiprocessing.get_context("fork")
is_done = context.Event()
context.Process(target=serve, args=(is_done,), daemon=True).start()
is_done.wait(100)
atexit.register(lambda: [infini.ops.sigmoid_infinilm(torch.ones(1), torch.ones(1)) for _ in range(3)])
print(current().target, current().batch_invariant, flash_attn.__name__)
"""

COMMAND = [sys.executable, "-m", "infinishim.cli"]


@pytest.fixture
def infinishim(tmp_path):
    def call(*args, **files):
        for name, source in files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        environment = {name: value for name, value in os.environ.items() if "INFINISHIM" not in name}
        command = [*COMMAND, *args]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)

    return call


def test_table_lists_the_sites_of_this_run_and_its_children(infinishim, tmp_path):
    (tmp_path / ".infinishim").mkdir()
    (tmp_path / ".infinishim" / "older.jsonl").write_text("{}\n")
    done = infinishim("run", "--verify", "1", "app.py", app=LEGACY_PROGRAM)
    assert (done.returncode, done.stdout) == (7, "")
    row = next(line for line in done.stderr.splitlines() if line.startswith("app.py:8"))
    assert row.split()[1:4] == ["paged_attention_infinilm", "2", "legacy"]
    assert "[index-dtype] block_tables is int64; needs int32" in done.stderr
    assert "build the index tensors as int32" in done.stderr
    assert [record.figures.verified for record in read_ledgers(tmp_path / ".infinishim").records] == [1, 1]


@pytest.mark.parametrize("program", [["echo.py"], ["-m", "echo"]])
def test_program_gets_its_arguments_even_those_that_look_like_ours(program, infinishim):
    source = "import sys, helper; print(__name__, sys.argv[1:], 'torch' in sys.modules)"
    words = ["--ledger", "x", "--help", "--", "-m"]
    done = infinishim("run", *program, *words, echo=source, helper="")
    assert (done.returncode, done.stdout) == (0, f"__main__ {words} False\n")
    assert "no legacy operator was called" in done.stderr


@pytest.mark.parametrize(("kind", "code"), [("KeyError", 1), ("KeyboardInterrupt", -signal.SIGINT)])
def test_exception_shows_the_programs_traceback_and_then_the_summary(kind, code, infinishim):
    done = infinishim("run", "bad.py", bad=f"import sys; sys.stdout.close(); raise {kind}('oops')")
    assert done.returncode == code
    assert done.stderr.count('  File "') == 1
    assert done.stderr.index(f"{kind}: ") < done.stderr.index("infinishim:")


@pytest.mark.parametrize("safe_path", ["", "1"])
def test_program_sees_the_names_and_the_exception_hook_that_python_gives_it(
    safe_path, infinishim, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONSAFEPATH", safe_path)
    source = "import sys; print(sys.path[0], sys.excepthook is sys.__excepthook__, sorted(globals()))"
    done = infinishim("run", "app.py", app=source)
    assert done.stdout == subprocess.check_output([sys.executable, "app.py"], cwd=tmp_path, text=True)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["absent.py"], "script absent.py does not exist"),
        (["-m", "absent"], "-m names 'absent'"),
        (["--verify", "5", "app.py"], "--verify is '5'; needs a share"),
        (["--target", "fa9", "app.py"], "target is 'fa9'; needs one of infiniops"),
        ([sys.executable, "app.py"], "is a native program; needs --native"),
        (["--ledgr", "app.py"], "--ledgr is not an option"),
    ],
)
def test_bad_usage_exits_with_2_and_runs_nothing(args, message, infinishim):
    done = infinishim("run", *args, app="print('ran')")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.mark.parametrize("program", [["app.py"], ["-m", "app"]])
def test_programs_own_modules_win_over_those_that_the_command_uses(program, infinishim, tmp_path):
    names = ["secrets", "typer", "json", "socket", "subprocess", "platform", "inspect", "typing", "__future__"]
    source = f"import os; print([hasattr(__import__(name), 'MINE') for name in {names}]); os.chdir('/')"
    done = infinishim("run", *program, app=source, **dict.fromkeys(names, "MINE = 1"))
    assert done.stdout == subprocess.check_output([sys.executable, *program], cwd=tmp_path, text=True)
    assert done.stdout.startswith("[True, True, True")
    assert done.stderr == "infinishim: no legacy operator was called\n"


def test_program_has_the_commands_process_and_input(tmp_path):
    (tmp_path / "app.py").write_text("import os; print(os.getpid(), input())")
    pipe = subprocess.PIPE
    process = subprocess.Popen([*COMMAND, "run", "app.py"], cwd=tmp_path, stdin=pipe, stdout=pipe, text=True)
    assert process.communicate("hello\n")[0] == f"{process.pid} hello\n"


def test_terminated_worker_late_calls_and_an_edited_script_are_told_as_they_are(infinishim, tmp_path):
    done = infinishim("run", "--target", "sdpa", "--batch-invariant", "--flash-attn", "app.py", app=UNRULY_PROGRAM)
    assert done.stdout == "sdpa True infinishim.compat.flash_attn\n"
    rows = [line.split()[1:-2] for line in done.stderr.splitlines() if line.startswith("app.py:")]
    assert rows == [["relu_infinilm", "at", "least", "8"], ["sigmoid_infinilm", "3"]]
    assert "infinishim: at least 11 calls from 2 legacy call sites" in done.stderr
    sources = {record.source for record in read_ledgers(tmp_path / ".infinishim").records}
    assert sources == {source_digest(UNRULY_PROGRAM.encode())}


def test_summary_has_the_counts_although_the_ledger_cannot_be_written(infinishim):
    source = "import infini.ops, torch; infini.ops.relu_infinilm(torch.ones(1), torch.ones(1))"
    done = infinishim("run", "--ledger", "app.py", "app.py", app=source)
    assert "cannot write its ledger" in done.stderr
    assert "1 call from 1 legacy call site" in done.stderr
