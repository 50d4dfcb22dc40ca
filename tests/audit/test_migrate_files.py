"""`migrate` harms no file, and its diff does what `--write` does."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from infinishim.audit import codemod
from infinishim.cli import migrate
from support.project import command

OLD = "from infini import ops\nops.relu_infinilm(x, y)\n"
NEW = OLD.replace("_infinilm", "")
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


def then(monkeypatch, module, name, action):
    """Have `action` happen whenever that function has run."""
    function = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: [function(*args), action()][0])


@pytest.mark.parametrize(
    ("module", "step", "said"),
    [
        (migrate, "scan", "[file] it changed while it was being read"),
        (codemod, "_rewrite_file", "a.py changed after being read, and is kept; nothing was written"),
    ],
)
def test_a_file_that_is_saved_meanwhile_is_kept_and_reported(project, monkeypatch, module, step, said):
    project.write("b.py", OLD)
    path = project.write("a.py", OLD)
    status, edit = path.stat(), OLD.replace("x", "z")

    def save():
        path.write_text(edit)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # so that only its bytes tell

    then(monkeypatch, module, step, save)
    assert said in project.migrate("--write").stderr
    assert project.read("a.py") == edit and sorted(os.listdir(project.root)) == ["a.py", "b.py"]


def test_a_file_that_is_deleted_meanwhile_does_not_come_back(project, monkeypatch):
    then(monkeypatch, migrate, "plan", project.write("a.py", OLD).unlink)
    assert project.migrate("--write").exit_code == 2 and os.listdir(project.root) == []


def test_a_link_out_of_the_tree_is_followed_only_if_its_file_is_named_too(project):
    theirs = project.root.parent / "theirs" / "a.py"
    theirs.parent.mkdir()
    theirs.write_text(OLD)
    (project.root / "a.py").symlink_to(theirs)
    (project.root / "folder").symlink_to(theirs.parent)
    assert "outside the scanned paths" in " ".join(project.migrate("--write").stderr.split())
    assert theirs.read_text() == OLD
    command("migrate", project.root, theirs, "--write")
    assert theirs.read_text() == NEW and (project.root / "a.py").is_symlink()


def test_a_hard_link_elsewhere_keeps_its_text(project):
    os.link(project.write("a.py", OLD), cached := project.root.parent / "cached.py")
    project.migrate("--write")
    assert (project.read("a.py"), cached.read_text()) == (NEW, OLD)


def test_drafts_of_a_killed_run_go_with_the_next_even_if_that_has_nothing_to_write(project):
    project.write("a.py", OLD)
    dying = "import os; os.replace = lambda *_: os._exit(9)\nfrom infinishim.cli.main import main; main()"
    subprocess.run([sys.executable, "-c", dying, "migrate", project.root, "--write"], check=False)
    assert project.read("a.py") == OLD and len(os.listdir(project.root)) == 2
    project.write("a.py", NEW)
    project.migrate("--write")
    assert os.listdir(project.root) == ["a.py"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_diff_that_cannot_be_written_is_one_line_and_exit_2(project):
    project.write("a.py", OLD)
    with open("/dev/full", "w") as full:
        args = [sys.executable, "-m", "infinishim.cli", "migrate", project.root, "--check"]
        result = subprocess.run(args, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert result.returncode == 2 and result.stderr.count("\n") == 1 and "No space left" in result.stderr


SPREAD = (
    "from infini.ops import zeros_infinilm  # 中文\n"
    + "zeros_infinilm(x,\n y)\n#\n#\n#\n#\n#\n#\n#\nzeros_infinilm(y, x)"
)
FILES = {
    "gbk.py": f"# coding: gbk\n{SPREAD}\n".encode("gbk"),
    "bom.py": SPREAD.encode("utf-8-sig"),
    "utf16.py": f"{SPREAD}\n".encode("utf-16"),
    "crlf.py": SPREAD.replace("\n", "\r\n").encode(),
    "cr.py": SPREAD.replace("\n", "\r").encode(),
    "mixed.py": SPREAD.replace("\n#", "\r\n#\f").encode(),
    "a name/模型 one.py": SPREAD.encode(),
    'a "quote".py': SPREAD.encode(),
    "behind_a_link.txt": SPREAD.encode(),
    "colour.py": SPREAD.replace("中文", "\x1b[31m").encode(),
}


@needs_git
def test_the_diff_applies_and_equals_write(project, tmp_path):
    for name, data in FILES.items():
        project.write(name, data)
    (project.root / "link.py").symlink_to("behind_a_link.txt")
    patched = shutil.copytree(project.root, tmp_path / "patched", symlinks=True)
    subprocess.run(["git", "apply"], input=project.migrate().stdout_bytes, cwd=patched, check=True)
    project.migrate("--write")
    for name, data in FILES.items():
        assert (patched / name).read_bytes() == (project.root / name).read_bytes() != data, name


@needs_git
@pytest.mark.parametrize("path", ["src", "src/deep/a.py", "."])
def test_the_diff_applies_where_the_command_was_typed_or_else_says_where(project, monkeypatch, path):
    project.write("src/deep/a.py", OLD)
    subprocess.run(["git", "init", "--quiet"], cwd=project.root, check=True)
    monkeypatch.chdir(project.root)
    result = command("migrate", path)
    elsewhere = re.search("pathsstartat(.*);applyitthere", "".join(result.stderr.split()))
    subprocess.run(["git", "apply"], input=result.stdout_bytes, cwd=elsewhere and elsewhere[1], check=True)
    assert project.read("src/deep/a.py") == NEW and bool(elsewhere) == (path != ".")


def test_each_hunk_names_its_lines_in_the_new_file_too(project):
    project.write("a.py", SPREAD.replace("(x,\n y)", "(x,\n\n\n y)") + "\n")
    diff = project.migrate().stdout
    project.migrate("--write")
    hunks = re.findall(r"(?m)^@@ -\S+ \+(\d+),(\d+) @@\n((?:[-+ ].*\n)+)", diff)
    lines = project.read("a.py").splitlines()
    assert len(hunks) == 2
    for first, length, body in hunks:
        new = [line[1:] for line in body.splitlines() if line[0] != "-"]
        assert lines[int(first) - 1 :][: int(length)] == new
