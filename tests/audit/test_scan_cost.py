"""A scan's time and memory stay in proportion to the text."""

import cProfile
import pstats
import time
import tracemalloc

import pytest

from infinishim.audit.scan import scan

CALL = "from infini import ops\nops.relu_infinilm(x, y)\n"


@pytest.mark.parametrize("rest", ["", "import os\nrope = 1\n", CALL], ids=["alone", "namesake", "call"])
def test_table_of_data_costs_little_more_memory_than_its_text(project, rest):
    text = "TABLE = [\n" + "    (1, 2.5e3, 'rope', None, {'é': -7}),\n" * 6000 + "]\n" + rest
    path = str(project.write("table.py", text))
    tracemalloc.start()
    try:
        result = scan([project.root])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12 * len(text) and not result.unreadable
    assert [site.line for file in result.files.values() for site in file.findings.sites] == [6004] * (rest == CALL)
    assert result.paths == [path]


@pytest.mark.parametrize(
    "text",
    [
        "model.eval()\nWEIGHTS = '" + "a1" * 50_000 + "'\n",
        "# paged_attention's inputs\n" + "x = array([1, 2])\n" * 8000,
    ],
    ids=["one long word", "a name in a comment"],
)
def test_large_file_of_data_is_passed_over_quickly(project, monkeypatch, text):
    monkeypatch.delattr("infinishim.audit.scan.python.parse")
    project.write("data.py", text)
    began = time.process_time()
    assert scan([project.root]).files == {}
    assert time.process_time() - began < 5  # a pattern that is quadratic in a word's length takes minutes


@pytest.mark.parametrize(
    ("head", "piece"),
    [
        ("", "if c:\n    f = ops.relu_infinilm\nf(x, y)\n"),
        ("", "if c:\n    from infini.ops import relu_infinilm as f\nf(x, y)\n"),
        ("f = None\n", "if c:\n    f = f or ops.relu_infinilm\nf(x, y)\n"),
        ("", "if c:\n    f = ops.ReluInfinilm(x, y)\nf(x, y)\n"),
        ("", "def g():\n    global f\n    f = ops.relu_infinilm\n    f(x, y)\n"),
        ("class A:\n", "    def g(self):\n        self.f = ops.relu_infinilm\n        self.f(x, y)\n"),
    ],
    ids=["alias", "import", "default", "instance", "global", "attribute"],
)
def test_work_is_linear_in_the_live_bindings_of_a_name(project, head, piece):
    def steps(bindings):
        project.write("a.py", f"from infini import ops\n{head}{piece * bindings}")
        with cProfile.Profile() as profile:
            [file] = scan([project.root]).files.values()
        assert len(file.findings.sites) == bindings and "reference" not in {site.use for site in file.findings.sites}
        return pstats.Stats(profile).total_calls

    steps(1)
    assert steps(200) < 6 * steps(40)
