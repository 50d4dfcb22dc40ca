import json
import random
from pathlib import Path

import pytest

from support.project import HEADER, command

SAMPLE = Path(__file__).parents[1] / "samples" / "baseline-v1.json"
PYTHON = "from infini import ops\nops.gelu_infinilm(x, 'none', y)\n"
AGAIN = "ops.gelu_infinilm(x, 'none', y)"
CPP = "void f() { infini::ops::ReluInfinilm::Call(x, y->data()); }\n"


@pytest.fixture
def baseline(project, tmp_path):
    project.write("a.py", PYTHON)
    project.write("src/b.cc", CPP)
    assert project.audit("--write-baseline", tmp_path / "baseline.json").exit_code == 0
    return tmp_path / "baseline.json"


def test_moving_and_reformatting_calls_changes_nothing(project, baseline):
    before = baseline.read_bytes()
    project.write("a.py", 'import infini.ops\n\ndef f():\n infini.ops.gelu_infinilm(\n  x,  # in\n  "none", (y),\n )\n')
    project.write("src/b.cc", "\nvoid f()\n{\n  infini::ops::ReluInfinilm::Call(\n x, /* out */ y -> data ( ) );\n}\n")
    result = project.audit("--baseline", baseline, "--write-baseline", baseline)
    assert result.exit_code == 0 and "0 new sites, 0 stale" in result.stdout
    assert baseline.read_bytes() == before


def test_an_identical_call_more_fails_the_gate_and_is_named(project, baseline):
    project.write("a.py", PYTHON + AGAIN)
    result = project.audit("--baseline", baseline)
    assert result.exit_code == 1 and result.stdout.endswith("1 new site, 0 stale\n  a.py:3  gelu_infinilm\n")


def test_a_new_site_adds_one_line_to_the_baseline(project, baseline):
    before = set(baseline.read_text().splitlines())
    project.write("a.py", PYTHON + "ops.zeros_infinilm(x, y)\n")
    project.audit("--write-baseline", baseline)
    assert len(before ^ set(baseline.read_text().splitlines())) == 1


def test_a_site_that_is_gone_is_stale_but_passes(project, baseline):
    project.write("a.py", "")
    result = project.audit("--baseline", baseline)
    assert result.exit_code == 0 and "a.py: gelu_infinilm(x, 'none', y)" in result.stdout


def test_in_a_checkout_a_subfolder_is_judged_by_the_whole_projects_baseline(project, baseline):
    (project.root / ".git").mkdir()
    assert "passed: 0 new sites, 0 stale" in command("audit", project.root / "src", "--baseline", baseline).stdout


def test_a_newly_unreadable_file_fails_the_gate_until_it_is_listed(project, baseline):
    project.write("c.py", PYTHON + "(")
    assert project.audit("--baseline", baseline, "--write-baseline", baseline).exit_code == 1
    assert project.audit("--baseline", baseline).exit_code == 0


@pytest.mark.parametrize(
    ("name", "addition", "passes"),
    [
        ("a.py", f"{AGAIN}  # infinishim: ignore, a benchmark", True),
        ("a.py", f"# infinishim: ignore\n{AGAIN}", True),
        ("a.py", "ops.relu_infinilm(\n x, y\n)  # noqa  # infinishim: ignore", True),
        ("a.py", f"x = 1  # infinishim: ignore\n{AGAIN}", False),
        ("a.py", "ops.relu_infinilm('# infinishim: ignore')", False),
        ("src/b.cc", "// infinishim: ignore\nvoid g() { op::rope_(x); }", True),
        ("src/b.cc", "void g() { op::rope_(x); /* infinishim: ignore */ }", True),
        ("src/b.cc", 'void g() { op::rope_("// infinishim: ignore"); }', False),
    ],
)
def test_a_comment_excuses_the_site_beside_or_under_it(project, baseline, name, addition, passes):
    project.write(name, project.read(name) + addition)
    assert project.audit("--baseline", baseline).exit_code == (0 if passes else 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_version_1_sample_opens_however_it_was_saved(project, baseline, encoding):
    baseline.write_bytes(SAMPLE.read_text().replace("\n", "\r\n").encode(encoding))
    assert "passed: 0 new sites, 0 stale" in project.audit("--baseline", baseline).stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "not JSON"), ("[]", "not a baseline"), ('{"format": "infinishim-baseline", "version": 2}', "version is 2")],
)
def test_a_bad_baseline_is_bad_input_and_nothing_is_written(project, baseline, content, message):
    baseline.write_text(content)
    result = project.audit("--baseline", baseline, "--write-baseline", baseline)
    assert result.exit_code == 2 and message in result.stderr and baseline.read_text() == content


def test_a_damaged_baseline_never_lets_a_new_site_through(project, baseline):
    rng = random.Random(0)
    project.write("a.py", PYTHON + "ops.zeros_infinilm(x, y)\n")
    sample = SAMPLE.read_bytes()
    scraps = [b"", b"\xff", b"\0", b"null", b"-1", b"[", b'"', b"{}", b"1e999", b"\\ud800", b"[" * 5000]
    codes = set()
    for _ in range(200):
        at = rng.randrange(len(sample))
        baseline.write_bytes(sample[:at] + rng.choice(scraps) + sample[at + rng.choice([0, 1, 6]) :])
        result = project.audit("--baseline", baseline, "--format", "json")
        assert str(baseline) in result.stderr if result.exit_code == 2 else json.loads(result.stdout)["baseline"]["new"]
        codes.add(result.exit_code)
    assert codes == {1, 2}


def test_a_baseline_written_without_a_ledger_accepts_calls_of_an_operator_that_it_lists_as_passed_on(project):
    calls = "for name in ('relu', 'sigmoid'):\n    getattr(ops, name + '_infinilm')(x, x)\n"
    project.write("a.py", f"{HEADER}x = torch.ones(2)\ntable = [ops.relu_infinilm]\n{calls}")
    baseline = project.root / "baseline.json"
    project.audit("--write-baseline", baseline)
    project.run("a.py")
    sites = project.sites("operator", "use", "new", options=("--baseline", baseline))
    assert sites[1:] == [("relu_infinilm", "run-time", False), ("sigmoid_infinilm", "run-time", True)]


@pytest.fixture(params=["checkouts", "folders"])
def roots(project, request):
    """Two trees, and a file that has the same name and call in both."""
    for name in ("core", "lm"):
        project.write(f"{name}/a.py", PYTHON)
        project.write(f"{name}/src/{name}.cc", CPP)
        if request.param == "checkouts":
            (project.root / name / ".git").mkdir()
    return project.root / "core", project.root / "lm"


@pytest.mark.parametrize("part", ["core", "lm", "lm/src", "lm/a.py"])
def test_a_baseline_for_two_roots_holds_for_any_part_of_them(project, roots, tmp_path, part):
    command("audit", *roots, "--write-baseline", tmp_path / "b.json")
    moved = project.root.rename(tmp_path / "elsewhere")
    assert "passed: 0 new sites, 0 stale" in command("audit", moved / part, "--baseline", tmp_path / "b.json").stdout


def test_one_root_of_two_still_gets_its_own_new_and_stale_sites(project, roots, tmp_path):
    command("audit", *roots, "--write-baseline", tmp_path / "b.json")
    project.write("lm/a.py", PYTHON + AGAIN)
    (roots[1] / "src" / "lm.cc").unlink()
    assert "failed: 1 new site, 1 stale" in command("audit", roots[1], "--baseline", tmp_path / "b.json").stdout


def test_a_baseline_for_one_root_excuses_nothing_in_another(roots, tmp_path):
    command("audit", roots[1], "--write-baseline", tmp_path / "b.json")
    report = json.loads(command("audit", *roots, "--baseline", tmp_path / "b.json", "--format", "json").stdout)
    assert [site["path"] for site in report["sites"] if site["new"]] == ["core/a.py", "core/src/core.cc"]


def test_renewing_a_baseline_on_one_root_keeps_the_others_entries(project, roots, tmp_path):
    command("audit", *roots, "--write-baseline", both := tmp_path / "b.json")
    project.write("lm/a.py", "")
    command("audit", roots[1], "--baseline", both, "--write-baseline", both)
    paths = [site["path"] for site in json.loads(both.read_text())["sites"]]
    assert paths == ["core/a.py", "core/src/core.cc", "lm/src/lm.cc"]


def test_moving_to_flash_attentions_entry_points_passes_the_gate(project, baseline):
    project.write("c.cc", "void f() { infinicore::op::mha_varlen_(out, q); }")
    assert project.audit("--baseline", baseline).exit_code == 0


def test_with_a_kind_the_gate_judges_that_kind_alone(project, baseline):
    project.write("c.cc", "void f() { infinicore::op::rope_(out, x); }")
    assert project.audit("--baseline", baseline, "--kind", "deprecated").exit_code == 0
    assert "failed: 1 new site, 0 stale" in project.audit("--baseline", baseline, "--kind", "entry-point").stdout
