"""The one way in which files are written."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from infinishim.core import tuning
from infinishim.core.writing import ChangedError, same_file, update, write_all, write_file

KILLED = """
import os, sys
from infinishim.core.writing import write_all
calls, step = [], getattr(os, sys.argv[1])
def second_call_is_signalled(*args):
    calls.append(step(*args))
    if len(calls) == 2:
        os.kill(os.getpid(), int(sys.argv[2]))
setattr(os, sys.argv[1], second_call_is_signalled)
write_all(dict.fromkeys("abc", b"new"))
"""


def held(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def killed(folder, step, number):
    for name in "abc":
        (folder / name).write_text("old")
    assert subprocess.run([sys.executable, "-c", KILLED, step, str(int(number))], cwd=folder).returncode == -number
    return held(folder)


@pytest.mark.parametrize(("step", "text"), [("fsync", "old"), ("replace", "new")])
def test_sigterm_leaves_all_files_old_or_all_new_and_no_draft(tmp_path, step, text):
    assert killed(tmp_path, step, signal.SIGTERM) == dict.fromkeys("abc", text)


def test_drafts_of_a_killed_writer_go_with_the_next_write(tmp_path):
    assert len(killed(tmp_path, "fsync", signal.SIGKILL)) == 5
    write_file(tmp_path / "a", "next")
    assert held(tmp_path) == {"a": "next", "b": "old", "c": "old"}


def test_drafts_of_a_running_writer_stay(tmp_path, monkeypatch):
    def fsync(descriptor):
        monkeypatch.undo()
        write_file(tmp_path / "b", "inner")

    monkeypatch.setattr(os, "fsync", fsync)
    write_file(tmp_path / "a", "outer")
    assert held(tmp_path) == {"a": "outer", "b": "inner"}


@pytest.mark.parametrize(("read", "now"), [(b"old", "edit"), (None, "edit"), (b"old", None)])
def test_a_file_that_changed_since_it_was_read_stops_them_all(tmp_path, read, now):
    a, b = tmp_path / "a", tmp_path / "b"
    a.write_text("old")
    if now:
        b.write_text(now)
    before = held(tmp_path)
    with pytest.raises(ChangedError, match="b changed after being read"):
        write_all({str(a): b"new", str(b): b"new"}, {str(a): b"old", str(b): read})
    assert held(tmp_path) == before


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs /dev/fd")
def test_a_descriptor_that_was_opened_to_append_is_appended_to(tmp_path):
    (tmp_path / "log").write_text("first ")
    with open(tmp_path / "log", "a") as log:
        (tmp_path / "stdout").symlink_to(f"/dev/fd/{log.fileno()}")
        write_file(tmp_path / "stdout", "second ")
        log.write("third")
    assert (tmp_path / "log").read_text() == "first second third"


def test_a_link_stays_a_link_and_the_file_looks_new_to_a_build_tool(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_text("old")
    os.utime(real, (0, 0))
    link.symlink_to(real)
    write_file(link, "")
    assert link.is_symlink() and real.read_text() == "" and real.stat().st_mtime > 0


def test_a_file_is_known_under_its_other_names(tmp_path):
    (tmp_path / "a").touch()
    os.link(tmp_path / "a", tmp_path / "hard")
    (tmp_path / "soft").symlink_to("future")
    assert same_file(tmp_path / "a", tmp_path / "hard") and same_file(tmp_path / "soft", tmp_path / "future")
    assert not same_file(tmp_path / "a", tmp_path / "future")


def test_an_update_starts_again_when_another_host_saves_meanwhile(tmp_path):
    def change(before):
        if before is None:
            (tmp_path / "a").write_text("theirs ")
        return (before or b"") + b"ours"

    update(tmp_path / "a", change)
    assert held(tmp_path) == {"a": "theirs ours"}


def test_tuning_saved_by_many_at_once_keeps_every_entry(tmp_path):
    path, machines = tmp_path / "tuning.json", [f"nvidia-{major}.0" for major in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda machine: tuning.save(path, machine, {"decode": ["native"]}), machines))
    assert tuning.load(path) == tuple(((machine, "decode"), ("native",)) for machine in machines)
