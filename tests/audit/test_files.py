import codecs
import os
import subprocess
import sys

import pytest

from support.project import command

PYTHON = "# {}\nfrom infini import ops\nops.relu_infinilm(x, y)\n"
CPP = '// {0}\nauto name = "{0}";\nvoid f() {{ infini::ops::ReluInfinilm::Call(x); }}\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=repr)
@pytest.mark.parametrize(
    ("encoding", "remark"),
    # The GBK remark ends in the byte of a backslash.
    [
        ("utf-8", "é\f\u2028"),
        ("utf-8-sig", "é"),
        ("gbk", "中文" + b"\x87\\".decode("gbk")),
        ("latin-1", "café"),
        ("utf-16", "é"),
    ],
)
def test_any_encoding_and_line_end_gives_the_same_sites(project, encoding, remark, newline):
    for name, source in (("a.py", PYTHON), ("b.cc", CPP)):
        project.write(name, source.format(remark).replace("\n", newline).encode(encoding))
    assert project.sites("path", "line") == [("a.py", 3), ("b.cc", 3)]


def test_every_gpu_dialect_and_header_is_read(project):
    names = [f"k.{suffix}" for suffix in ("CPP", "cu", "cuh", "h", "hpp", "maca", "mlu", "mu", "xpu")]
    for name in [*names, "notes.txt"]:
        project.write(name, CPP.format(""))
    assert project.sites("path") == [(name,) for name in names]


def test_what_cannot_be_read_is_listed_with_the_reason(project):
    project.write("broken.py", "from infini import ops\nops.relu_infinilm(x\n")
    project.write("huge.cc", b" " * (9 << 20))
    project.write("nul.py", PYTHON.encode("utf-16-le"))
    project.write("deep.py", "from infini import ops\nops.relu_infinilm(" + "+".join("x" * 5000) + ")")
    (project.root / "gone.py").symlink_to("nowhere.py")
    os.mkfifo(project.root / "pipe.cc")
    reasons = {each["path"]: each["reason"] for each in project.report()["unreadable"]}
    assert sorted(reasons) == ["broken.py", "deep.py", "gone.py", "huge.cc", "nul.py", "pipe.cc"]
    assert "line 2" in reasons["broken.py"] and "8 MiB" in reasons["huge.cc"]
    assert "6 unreadable" in project.audit().stdout


def test_gitignore_files_apply_as_in_git(project):
    (project.root / ".git").mkdir()
    project.write(".gitignore", codecs.BOM_UTF8 + b"build/\r\n*_gen.py\r\n/top.py\r\n!\r\n")
    project.write("src/.gitignore", "!kept_gen.py\nlocal.py\n")
    names = "build/a.py top.py local.py src/top.py src/a_gen.py src/kept_gen.py src/local.py src/build/a.py"
    for name in names.split():
        project.write(name, PYTHON)
    assert project.sites("path") == [("local.py",), ("src/kept_gen.py",), ("src/top.py",)]
    assert "2 legacy call sites" in command("audit", project.root / "src").stdout
    assert "1 legacy call site" in command("audit", project.root / "build").stdout


def test_exclude_takes_patterns_from_the_root_or_the_working_directory(project, monkeypatch):
    for name in ("a.py", "vendor/a.py", "src/old/a.py", "src/test_a.py"):
        project.write(name, PYTHON)
    monkeypatch.chdir(project.root.parent)
    options = ("--exclude", "vendor", "--exclude", "./project/src/old", "--exclude", "test_*.py")
    assert project.sites("path", options=options) == [("a.py",)]


def test_links_and_overlapping_paths_count_a_site_once(project):
    project.write("src/a.py", PYTHON)
    (project.root / "src/loop").symlink_to(project.root)
    (project.root / "b.py").symlink_to("src/a.py")
    assert project.sites("path", options=[project.root / "src", project.root / "src/a.py"]) == [("src/a.py",)]


def test_a_missing_path_is_bad_input(tmp_path):
    result = command("audit", tmp_path / "nowhere")
    assert result.exit_code == 2 and "nowhere does not exist" in result.stderr


def test_audit_runs_no_scanned_code_and_imports_no_heavy_library(project):
    project.write("a.py", PYTHON + "open('ran', 'w')\n")
    project.ledger.mkdir()
    args = [sys.executable, "-X", "importtime", "-m", "infinishim.cli", "audit", ".", "--ledger", project.ledger]
    result = subprocess.run(args, cwd=project.root, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "a.py:3" in result.stdout and not (project.root / "ran").exists()
    assert "typer" in imported and not imported & {"torch", "jinja2", "numpy"}
