"""Whatever may hold a legacy call is a site, or is named in a notice."""

import json
import os
import subprocess

import pytest

CALL = "from infini import ops\nops.relu_infinilm(x, y)\n"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"


def git(project, *args):
    subprocess.run(["git", "-C", project.root, *args], check=True, capture_output=True)


def notices(project):
    return project.report()["notices"]


def notebook(*cells, as_lists=True, indent=1, **metadata):
    listed = [
        {
            "cell_type": "markdown" if cell.startswith("# Title") else "code",
            "outputs": [{"text": ["ops.gelu_infinilm(printed)"]}],
            "source": cell.splitlines(keepends=True) if as_lists else cell,
        }
        for cell in cells
    ]
    return json.dumps({"cells": listed, "metadata": metadata, "nbformat": 4}, indent=indent).encode()


@pytest.mark.parametrize("name", ["bin/serve", "serve-1.2", "hook.cgi", "job.txt", "a.out"])
@pytest.mark.parametrize(
    "first", ["#!/usr/bin/python3.11", "\ufeff#!/usr/bin/env python\r", "#!/usr/bin/env -S uv run --script"]
)
def test_script_is_known_by_its_first_line(project, name, first):
    project.write(name, f"{first}\n{CALL}")
    assert project.sites("path", "line") == [(name, 3)]


@pytest.mark.parametrize(
    "name",
    [
        "run.sh",
        "SConstruct",
        "fast.pyx",
        "kernel.cc.in",
        "layer.py.j2",
        "model.yaml",
        "app.wsgi",
        "ops.def",
        "CMakeLists.txt",
        "pixi.toml",
    ],
)
def test_code_in_another_language_that_names_an_operator_gets_a_notice(project, name):
    project.write(name, CALL)
    project.write(f"clean/{name}", "the rope of a random_sample\n")
    project.write("README.md", CALL)
    project.write("program", b"\x7fELF\0relu_infinilm")
    project.write("a.py", "")
    assert notices(project) == [f"{name} names relu_infinilm, and is neither Python nor C++; not counted"]


@pytest.mark.parametrize(
    ("name", "content", "is_named"),
    [
        ("model.json", '{"activation": "infini.ops.relu_infinilm"}', True),
        ("baseline.json", '{"operator": "relu_infinilm", "text": "from infini.ops import relu_infinilm"}', False),
        ("pyproject.toml", 'attention = "infinicore:paged_attention"', True),
        ("vendor.patch", "+ops.relu_infinilm(x, y)\n", True),
        ("migrate.diff", "-ops.relu_infinilm(x, y)\n+ops.relu(x, y)\n", False),
        ("tool", f"#!/usr/bin/python\n{CALL}".encode("utf-16"), True),
        ("job.txt", "#!/bin/sh\npython -c 'ops.relu_infinilm(x, y)'\n", True),
        ("notes.txt", CALL, False),
        ("load.rs", 'lib.get(b"_ZN6infini3ops12ReluInfinilm4CallEv")', True),
        ("lost.pyc", b"\xa7\r\r\n\0", True),
        ("a.pyc", b"\xa7\r\r\n\0", False),
        ("__pycache__/old.cpython-311.pyc", b"\xa7\r\r\n\0", False),
        *((name, POINTER, True) for name in ("b.py", "b.cc", "b.ipynb", "b.pyx")),
        ("weights.bin", POINTER, False),
        ("app.pyz", b"PK\3\4\0", True),
        ("weights.gguf", b"GGUF" * 100 + b"\0", False),
        ("run.sh", "python -c 'ops.relu_infinilm(x, y)'  # infinishim: ignore\n", False),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 16 else "",
)
def test_other_files_are_named_only_if_they_can_lead_to_a_call(project, name, content, is_named):
    project.write("a.py", "")
    project.write(name, content)
    report = project.report()
    assert [each.partition(" ")[0] for each in report["notices"]] == [name] * is_named and report["done"] != is_named


def test_submodule_that_is_not_checked_out_is_named(project):
    project.write(".gitmodules", "".join(f'[submodule "{each}"]\r\n\tpath = deps/{each}\r\n' for each in "abcd"))
    project.write("deps/a/a.py", "")
    (project.root / "deps/b").mkdir()
    assert project.report("--exclude", "d/")["notices"] == [
        "2 submodules not checked out, so not scanned: deps/b, deps/c"
    ]


def test_sparse_checkout_is_not_done(project):
    project.write("kept/a.py", "")
    project.write("absent/a.py", CALL)
    git(project, "init")
    git(project, "add", ".")
    git(project, "-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "-m", "a")
    git(project, "sparse-checkout", "set", "kept")
    report = project.report()
    assert not report["done"] and "sparse checkout" in report["notices"][0]
    git(project, "sparse-checkout", "disable")
    assert notices(project) == []


CELLS = [
    "# Title\nops.sigmoid_infinilm(prose)",
    "%matplotlib inline\n!pip install \\\n  infini\nfrom infini import ops\nfiles = !ls",
    "",
    "x = 1\nops.relu_infinilm(x,\n    y)",
    "%%time\nfor _ in range(3):\n    %timeit -n 10 ops.gelutanh_infinilm(x, y)\nops?",
    "await ready()\nops.zeros_infinilm(x, y)  # infinishim: ignore\n",
]


@pytest.mark.parametrize("options", [{}, {"as_lists": False}, {"indent": None}], ids=str)
def test_notebook_is_scanned_by_cell(project, options):
    lines = project.write("a.ipynb", notebook(*CELLS, **options)).read_text().split("\n")
    assert project.sites("operator", "cell", "cell_line", "column", "excused") == [
        ("relu_infinilm", 4, 2, 1, False),
        ("gelutanh_infinilm", 5, 3, 19, False),
        ("zeros_infinilm", 6, 2, 1, True),
    ]
    assert all(operator in lines[line - 1] for operator, line in project.sites("operator", "line"))
    assert notices(project) == [] and "a.ipynb:cell 4:2" in project.audit().stdout


def test_notebook_fails_the_baseline_and_is_never_rewritten(project, tmp_path):
    project.write("a.py", "")
    project.audit("--write-baseline", tmp_path / "b.json")
    path = project.write("a.ipynb", notebook(CALL))
    assert project.audit("--baseline", tmp_path / "b.json").exit_code == 1
    assert "cell 1 of a notebook" in project.migrate("--write").stderr
    assert path.read_bytes() == notebook(CALL)


def test_migrate_keeps_an_import_that_a_notebook_takes_from_a_module(project):
    project.write("a.py", "from infini.ops import relu_infinilm\nrelu_infinilm(x, y)\n")
    project.write("b.ipynb", notebook("%time 1\nfrom a import relu_infinilm\nrelu_infinilm(x, y)"))
    project.migrate("--write")
    assert "relu_infinilm" in project.read("a.py").partition("\n")[0]


def test_what_a_notebook_holds_beside_python_is_named(project):
    project.write("bash.ipynb", notebook("1", f"%%bash\npython - <<E\n{CALL}E", "!python -c 'ops.gelu_infinilm()'"))
    project.write("broken.ipynb", notebook(CALL, "def (:", "ops.gelu_infinilm(x"))
    project.write("cpp.ipynb", notebook("ReluInfinilm::Call(x);", kernelspec={"language": "C++17"}))
    project.write("merge.ipynb", b"<<<<<<< ours\n" + notebook(CALL))
    project.write("pointer.ipynb", "oid sha256:4d7a\n")
    report = project.report()
    assert [site["path"] for site in report["sites"]] == ["broken.ipynb"]
    assert [(each["path"], each["reason"][:22]) for each in report["unreadable"]] == [
        ("broken.ipynb", "syntax error in cell 3"),
        ("merge.ipynb", "not JSON on line 1: Ex"),
    ]
    for name, words in [("bash", "cell 2"), ("bash", "cell 3"), ("cpp", "ReluInfinilm"), ("pointer", "not JSON")]:
        assert any(each.startswith(name) and words in each for each in report["notices"])


def test_large_outputs_do_not_make_a_notebook_unreadable(project):
    project.write("a.ipynb", notebook(CALL).replace(b"printed", b"A" * (9 << 20)))
    assert project.sites("cell") == [(1,)]


def test_ignore_rules_hide_only_what_git_does_not_track(project):
    for name in ("models/kept.py", "models/deep/模型.py", "models/stray.py", "a_gen.py", "b_gen.py", "models/sub/a.py"):
        project.write(name, CALL)
    project.write(".gitignore", "models/\n*_gen.py\n")
    git(project, "init")
    git(project, "add", "-f", "models/kept.py", "models/deep", "a_gen.py")
    git(project, "init", "models/sub")
    git(project, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},models/sub")
    git(project, "config", "core.fsmonitor", f"touch {project.root}/ran")
    found = [path for (path,) in project.sites("path")]
    assert found == ["a_gen.py", "models/deep/模型.py", "models/kept.py", "models/sub/a.py"]
    assert notices(project) == [] and not (project.root / "ran").exists()


def test_without_git_the_ignored_code_is_named(project):
    for name in ("a.py", "models/deep/a.py", "logs/a.txt"):
        project.write(name, CALL)
    project.write(".gitignore", "models/\nlogs/\n")
    [notice] = notices(project)
    assert notice.startswith("models is matched by an ignore rule")


@pytest.mark.parametrize(
    ("marker", "skipped", "what"),
    [
        ("env/pyvenv.cfg", "env", "a virtual environment"),
        ("env/conda-meta/history", "env", "a conda environment"),
        (".pixi/envs/default/conda-meta/history", ".pixi/envs/default", "a conda environment"),
        (None, "lib/python3.11/site-packages", "a folder of installed packages"),
        ("deps/engine-1.0.dist-info/RECORD", "deps/engine", "an installed package"),
    ],
)
def test_environment_is_skipped_with_a_notice_and_never_rewritten(project, marker, skipped, what):
    if marker:
        project.write(marker, "engine/a.py,sha256=x,1\n")
    theirs = project.write(f"{skipped}/bin/a.py", CALL)
    project.write("deps/own.py", CALL)
    assert project.sites("path") == [("deps/own.py",)]
    assert notices(project) == [f"{skipped} is {what}; skipped"]
    project.migrate("--write")
    assert theirs.read_text() == CALL != project.read("deps/own.py")


def test_link_is_followed_when_its_target_is_not_scanned_under_its_own_name(project, tmp_path):
    (tmp_path / "outside.py").write_text(CALL)
    for name in ("env/a.py", "old/a.py", "plain.txt", "seen.py"):
        project.write(name, CALL)
    project.write("env/pyvenv.cfg", "")
    targets = {"a.py": "env/a.py", "b.py": "old/a.py", "c.py": "plain.txt", "d": "../outside.py", "e": "seen.py"}
    for link, target in {**targets, "folder": "old", "twice.py": "old/a.py"}.items():
        os.symlink(target, project.root / link)
    report = project.report("--exclude", "old/")
    assert [site["path"] for site in report["sites"]] == ["a.py", "b.py", "c.py", "d", "seen.py"]
    assert "folder is a link to a folder; skipped" in report["notices"]


def test_notebook_gets_the_names_of_a_script_that_it_runs(project):
    project.write("setup_cell.py", "from infini.ops import relu_infinilm as act\n")
    project.write("a.ipynb", '{"cells": [{"cell_type": "code", "source": "%run -i setup_cell.py\\nact(x, y)"}]}')
    assert project.sites("path", "cell_line") == [("a.ipynb", 2)]


def test_cell_of_an_unknown_type_is_scanned_as_code(project):
    project.write("a.ipynb", json.dumps({"cells": [{"cell_type": "python", "source": CALL}]}))
    assert project.sites("cell") == [(1,)]


def test_it_is_not_done_if_an_environment_was_made_in_a_folder_of_code(project):
    project.write("a.py", "")
    project.write("service/pyvenv.cfg", "")
    assert project.report()["done"]
    project.write("service/serve.py", CALL)
    assert not project.report()["done"] and "other code" in notices(project)[0]


def test_mangled_entry_point_in_a_cpp_string_gets_a_notice(project):
    project.write("a.cc", 'auto f = dlsym(lib, "_ZN10infinicore2op15paged_attentionENS_6TensorE");\n')
    assert [each.partition(" ")[0] for each in notices(project)] == ["a.cc:1:"]
