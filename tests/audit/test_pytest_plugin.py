import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.project import DECODE

MODEL = f"""\
from infini import ops
def accepted(b):
    {DECODE}
"""
TESTS = """\
import pytest, torch
from support.paged import Batch
import model

def test_narrow():
    model.accepted(Batch([1], [5]))

def test_wide():
    model.added(Batch([1], [5], index_dtype=torch.int64))

@pytest.mark.infinishim_both_routes
def test_marked():
    model.accepted(Batch([1], [5]))

def test_with_fixture(infinishim_route):
    from infinishim.routing import explain
    x = torch.ones(1)
    assert explain(model.ops.relu_infinilm, x, x).route == infinishim_route
"""


def run_pytest(project, *options):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    folders = [project.root, Path(__file__).parents[1], os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, folders)))
    # By name, so that the test holds where infinishim is on the path but not installed.
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    args = [sys.executable, "-m", "pytest", "-q", "-p", "infinishim.cli.pytest_plugin", "--strict-markers", *options]
    return subprocess.run(args, cwd=project.root, env=environment, capture_output=True, text=True, timeout=240)


@pytest.fixture
def suite(project):
    project.write("model.py", MODEL)
    project.write("conftest.py", "import infini.ops")
    project.write("test_model.py", TESTS)
    project.audit("--write-baseline", project.root / "baseline.json")
    project.write("model.py", f"{MODEL}def added(b):\n    {DECODE.replace('b.scale', '0.1')}\n")
    return project


GATES = ("--infinishim-fail-on-fallback", "--infinishim-baseline=baseline.json")


def test_under_xdist_the_summary_names_tests_and_the_gates_name_sites(suite):
    pytest.importorskip("xdist")
    result = run_pytest(suite, "-p", "xdist.plugin", "-n2", *GATES, f"--infinishim-ledger={suite.ledger}")
    assert result.returncode == 1 and "6 passed" in result.stdout, result.stdout + result.stderr
    assert "4 calls from 2 legacy call sites: 2 ran canonical, 2 legacy" in result.stdout
    assert "    test: test_model.py::test_wide\n" in result.stdout
    assert [line for line in result.stdout.splitlines() if line.startswith("FAILED")] == [
        "FAILED model.py:5 paged_attention_infinilm: ran on the legacy route",
        "FAILED model.py:5 paged_attention_infinilm: not in the baseline",
    ]
    names = ["test_marked[canonical]", "test_marked[legacy]", "test_narrow"]
    assert suite.sites("status", "tests")[0] == ("ready", [f"test_model.py::{name}" for name in names])


def test_the_gates_pass_when_only_accepted_sites_run_and_none_falls_back_unasked(suite):
    result = run_pytest(suite, "--infinishim", *GATES, "-k", "not wide")
    assert result.returncode == 0 and "3 calls from 1 legacy call site" in result.stdout, result.stdout
    assert not (suite.root / ".infinishim").exists()


def test_when_off_it_imports_nothing_and_prints_nothing(project):
    project.write(
        "test_off.py",
        """\
        import sys
        def test_off():
            loaded = {name for name in sys.modules if name.startswith(("torch", "infini"))}
            assert loaded == {"infinishim", "infinishim.cli", "infinishim.cli.pytest_plugin"}
        """,
    )
    result = run_pytest(project)
    assert result.returncode == 0 and "infinishim" not in result.stdout, result.stdout
