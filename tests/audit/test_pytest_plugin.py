import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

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


def outcomes(junit):
    """By test: the tag and the text of what went wrong."""
    cases = ElementTree.parse(junit).iter("testcase")
    return {
        case.get("name"): (each.tag, each.text) for case in cases for each in case if each.tag in ("failure", "error")
    }


def test_under_xdist_the_summary_names_tests_and_a_gate_fails_the_test_that_broke_it(suite):
    pytest.importorskip("xdist")
    options = "-p", "xdist.plugin", "-n2", f"--infinishim-ledger={suite.ledger}", "--junitxml=junit.xml"
    result = run_pytest(suite, *GATES, *options)
    assert result.returncode == 1 and "1 failed, 5 passed" in result.stdout, result.stdout + result.stderr
    assert "4 calls from 2 legacy call sites: 2 ran canonical, 2 legacy" in result.stdout
    assert "    test: test_model.py::test_wide\n" in result.stdout
    [(name, (_, text))] = outcomes(suite.root / "junit.xml").items()
    assert name == "test_wide" and "[index-dtype]" in text
    assert [line for line in text.splitlines() if not line.startswith(" ")][-2:] == [
        "model.py:5 paged_attention_infinilm: ran on the legacy route",
        "model.py:5 paged_attention_infinilm: not in the baseline",
    ]
    names = ["test_marked[canonical]", "test_marked[legacy]", "test_narrow"]
    assert suite.sites("status", "tests")[0] == ("ready", [f"test_model.py::{name}" for name in names])


FALLBACKS = f"""\
import multiprocessing, os, unittest, pytest, torch
from infini import ops
from support.paged import Batch

b = Batch([1], [5], index_dtype=torch.int64, device="cpu")
def wide():
    {DECODE}

def test_excused():
    {DECODE}  # infinishim: ignore
def test_excused_and_found_only_by_running():
    # infinishim: ignore
    {DECODE.replace("ops.paged_attention_infinilm", "vars(ops)['_'.join(['paged_attention', 'infinilm'])]")}
def test_first(): wide()
def test_second(): wide()
def test_innocent(): pass
@pytest.fixture
def prepared(): wide()
def test_fixture(prepared): pass
@pytest.mark.xfail
def test_expected_to_fail(): wide(); assert False
class Case(unittest.TestCase):
    def test_method(self): wide()
def test_child():
    torch.set_num_threads(1)
    child = multiprocessing.get_context("fork").Process(target=wide)
    child.start(); child.join()
def test_target(b=Batch([1], [5], page_size=16, device="cpu")):
    assert os.environ["INFINISHIM_TARGET"] == "infiniops"
    {DECODE}
def test_both(infinishim_route): wide()
def test_on_target(b=Batch([1], [5], page_size=256, device="cpu")):
    {DECODE}
{DECODE}
"""


def test_each_fallback_shows_on_its_own_test_unless_a_comment_excuses_it(project):
    project.write("test_a.py", FALLBACKS)
    result = run_pytest(project, GATES[0], "--infinishim-target=infiniops", "--junitxml=junit.xml", "--tb=short")
    assert result.returncode == 1 and re.search(r"8 failed, 5 passed.* 1 error", result.stdout), result.stdout
    found = outcomes(project.root / "junit.xml")
    assert found.pop("infinishim")[1].startswith(f"Outside any test:\ntest_a.py:{FALLBACKS.count(chr(10))} ")
    assert "[block-size]" in found.pop("test_target")[1]
    assert (
        found.pop("test_both[canonical]")[1].count("the test asks for both routes")
        and "allow legacy" not in result.stdout
    )
    blamed = ("first", "second", "fixture", "expected_to_fail", "method", "child")
    assert set(found) == {f"test_{name}" for name in blamed}
    assert all(tag == "failure" and text.startswith("test_a.py:7 ") for tag, text in found.values())


def test_the_gates_pass_when_only_accepted_sites_run_and_none_falls_back_unasked(suite):
    result = run_pytest(suite, "--infinishim", *GATES, "-k", "not wide")
    assert result.returncode == 0 and "3 calls from 1 legacy call site" in result.stdout, result.stdout
    assert "providers" not in result.stdout and "LegacyFallbackWarning" not in result.stdout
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
