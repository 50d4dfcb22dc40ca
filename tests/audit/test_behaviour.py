"""Whatever `migrate` does to a program, the program does the same as before."""

import os
import re
import shutil
import sys
import types

import pytest
import torch

from infinishim.compat import install, uninstall
from support.known_programs import DECLINED, MOVED
from support.programs import Log, described, program
from support.project import Project
from support.routes import forget_everything

CASES = int(os.environ.get("INFINISHIM_TEST_CASES", "80"))
FIRST = int(os.environ.get("INFINISHIM_TEST_SEED", "0"))


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    install()
    yield
    uninstall()


def behaviour(project):
    sys.modules["log"] = module = types.ModuleType("log")
    module.log = log = Log()
    sys.path.insert(0, str(project.root))
    torch.manual_seed(0)
    try:
        project.run("main.py")
    except Exception as error:
        log.see("died", error)
    finally:
        sys.path.remove(str(project.root))
        sys.path_importer_cache.pop(str(project.root), None)
        for name in ("log", "layers", "doubles", "backend"):
            sys.modules.pop(name, None)
    return log.events, described(log.made)


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
def test_a_program_behaves_after_migrate_as_before(tmp_path, installed):
    moved = left = died = 0
    for seed in range(FIRST, FIRST + CASES):
        forget_everything()  # a process's ledger holds only so many sites
        project = Project(tmp_path / str(seed) / "project")
        for name, text in program(seed).items():
            project.write(name, text.encode())
        before = behaviour(project)
        result = project.migrate("--write")
        counts = re.search(r"Rewrote (\d+) sites? in \d+ files?; (\d+) left", result.stderr)
        assert counts and "[file]" not in result.stderr, f"seed {seed}\n{result.stderr}"
        moved, left, died = moved + int(counts[1]), left + int(counts[2]), died + (before[0][-1][0] == "died")
        if int(counts[1]):
            assert behaviour(project) == before, f"seed {seed}\n{project.read('layers.py')}\n{project.read('main.py')}"
        shutil.rmtree(project.root.parent)
    print(f"{CASES} programs, of which {died} die: {moved} sites rewritten, {left} declined")
    assert moved > (moved + left) / 4 and died < CASES / 8, "a test of programs that are never rewritten proves nothing"


def written(project, files):
    for name, text in files.items():
        project.write(name, text)
    before = behaviour(project)
    assert before[0] and before[0][-1][0] != "died", before[0]
    return before


@pytest.mark.parametrize("files", MOVED.values(), ids=MOVED)
def test_a_known_program_is_rewritten_and_behaves_as_before(project, installed, files):
    before = written(project, files)
    result = project.migrate("--write")
    assert "Rewrote 1 site" in result.stderr, result.stderr
    assert behaviour(project) == before, project.read("layers.py")


@pytest.mark.parametrize(("code", "files"), DECLINED.values(), ids=DECLINED)
def test_a_known_program_that_a_rewrite_would_change_is_declined(project, installed, code, files):
    written(project, files)
    result = project.migrate("--check")
    assert result.exit_code == 0 and f"[{code}]" in result.stderr, result.stdout + result.stderr
