"""The built wheel works from outside the checkout."""

import graphlib
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]
AT_THE_TOP = ["canonical", "compat", "legacy", "routing"]

PROGRAM = """
import infini.ops, torch
infini.ops.relu_infinilm(torch.ones(2), torch.empty(2))
print(infini.ops.__file__)
"""


@pytest.mark.parametrize("links", [True, False], ids=["links", "a clone without links"])
def test_wheel_holds_every_file_under_one_package_and_runs_a_program(tmp_path, links):
    source, site = tmp_path / "source", tmp_path / "site"
    expected = set()
    for folder in ["src/infinishim", *AT_THE_TOP]:
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        for parent, _, names in os.walk(source / folder):
            inside = Path(parent).relative_to(source).as_posix().removeprefix("src/infinishim").strip("/")
            expected.update(Path("infinishim", inside, name).as_posix() for name in names if name not in AT_THE_TOP)
    for folder in [] if links else AT_THE_TOP:
        link = source / "src" / "infinishim" / folder
        link.unlink()
        link.write_text(f"../../{folder}")  # what git checks out in its place
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "--no-index", source]
    subprocess.run(build, cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(site)

    (tmp_path / "app.py").write_text(PROGRAM)
    done = subprocess.run(
        [sys.executable, "-m", "infinishim.cli", "run", "app.py"],
        cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)}, capture_output=True, text=True, check=True,
    )  # fmt: skip
    assert done.stdout.startswith(str(site))
    assert "app.py:3" in done.stderr


def test_no_module_imports_itself_through_others():
    """import-linter's contract compares siblings, and does not see a package and its own module."""
    graph = grimp.build_graph("infinishim", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "infinishim.routing.route" in graphlib.TopologicalSorter(imports).static_order()
