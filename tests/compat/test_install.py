"""`install()` where upstream is absent, in this process and in its children."""

import importlib
import os
import subprocess
import sys
import venv
from unittest import mock

import pytest

from infinishim.compat import install, uninstall
from infinishim.compat.children import install_in_children
from support.upstream import importable

SUBMODULES = [
    "infini", "infini.ops", "infinicore", "infinicore.nn", "infinicore.nn.functional", "infinicore.utils",
    "infinicore.ops.paged_attention", "infinicore.device", "infinicore.nn.functional.rope",
]  # fmt: skip


@pytest.fixture(autouse=True)
def _nothing_imported():
    with mock.patch.dict(os.environ), importable():
        yield
        uninstall()


def run(*args, python=sys.executable):
    done = subprocess.run([python, *map(str, args)], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done


def test_upstreams_names_give_the_very_stand_in_modules():
    install()
    for name in SUBMODULES:
        assert importlib.import_module(name) is importlib.import_module(f"infinishim.compat.{name}")


def test_importing_a_submodule_leaves_its_namesake_in_place():
    install()
    import infinicore
    from infinicore.device import device
    from infinicore.nn.functional.rope import rope
    from infinicore.ops.mha_varlen import mha_varlen

    assert (infinicore.device, infinicore.nn.functional.rope, infinicore.mha_varlen) == (device, rope, mha_varlen)
    assert infinicore.ops.mha_varlen.mha_varlen is mha_varlen


def test_uninstall_undoes_any_number_of_installs():
    finders, environment = sys.meta_path[:], dict(os.environ)
    install()
    install()
    install_in_children()
    for name in SUBMODULES:
        importlib.import_module(name)
    uninstall()
    assert (sys.meta_path, dict(os.environ)) == (finders, environment)
    for name in SUBMODULES:
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(name)


def test_submodule_outside_our_scope_is_not_found():
    install()
    with pytest.raises(ModuleNotFoundError, match=r"infinicore\.ops\.kron"):
        importlib.import_module("infinicore.ops.kron")


def test_mere_folders_with_upstreams_names_are_not_taken_for_it(tmp_path):
    for folder in ("infinicore/ops", "infini/ops"):
        (tmp_path / folder).mkdir(parents=True)
    sys.path.insert(0, str(tmp_path))
    install()
    import infini.ops
    import infinicore

    assert callable(infinicore.paged_attention) and callable(infini.ops.paged_attention_infinilm)


def test_another_projects_infini_package_keeps_its_modules_and_gains_ops(tmp_path):
    (tmp_path / "infini").mkdir()
    (tmp_path / "infini/__init__.py").touch()
    (tmp_path / "infini/rt.py").write_text("theirs = True")
    sys.path.insert(0, str(tmp_path))
    install()
    import infini
    from infini import ops, rt

    assert rt.theirs and callable(ops.paged_attention_infinilm)
    uninstall()
    assert infini.rt is rt and not hasattr(infini, "ops")


def test_child_gets_the_shim_and_the_users_sitecustomize_but_no_torch(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("owner = 'user'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    install_in_children()
    install_in_children()
    code = "import sys, infini, sitecustomize; print(infini.__name__, sitecustomize.owner, 'torch' in sys.modules)"
    done = run("-c", code)
    assert (done.stdout.split(), done.stderr) == (["infinishim.compat.infini", "user", "False"], "")
    uninstall()
    assert os.environ["PYTHONPATH"].startswith(str(tmp_path))


def test_users_broken_sitecustomize_is_reported_and_the_shim_still_installs(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import missing_dependency")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    install_in_children()
    assert "missing_dependency" in run("-c", "import infini").stderr


def test_child_interpreter_without_infinishim_starts_quietly(tmp_path):
    venv.create(tmp_path, symlinks=True)
    os.environ.pop("PYTHONPATH", None)
    install_in_children()
    done = run("-c", "import importlib.util as u; print(u.find_spec('infinishim'))", python=tmp_path / "bin/python")
    assert (done.stdout, done.stderr) == ("None\n", "")


WORKER = """
import multiprocessing, os, pathlib, sys

def work(name):
    import infinicore, torch
    token = infinicore.nn.functional.random_sample(torch.tensor([0.0, 3.0, 1.0]), 0.0, 1.0, 1, 1.0)
    pathlib.Path(sys.argv[1], name).write_text(str(token.item()))

if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        work("rank" + os.environ["LOCAL_RANK"])
    else:
        child = multiprocessing.get_context("spawn").Process(target=work, args=["spawned"])
        child.start()
        child.join()
"""
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1"]  # fmt: skip


@pytest.mark.parametrize(
    ("launcher", "workers"), [([], ["spawned"]), (TORCHRUN, ["rank0", "rank1"])], ids=["spawn", "torchrun"]
)
def test_workers_run_an_unchanged_legacy_program(tmp_path, launcher, workers):
    (tmp_path / "program.py").write_text(WORKER)
    (tmp_path / "out").mkdir()
    install_in_children()
    run(*launcher, tmp_path / "program.py", tmp_path / "out")
    assert {path.name: path.read_text() for path in (tmp_path / "out").iterdir()} == dict.fromkeys(workers, "1")
