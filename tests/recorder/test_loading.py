"""The recorder beside the dynamic loader: forks while its lock is held, and files that change under a program."""

import shutil

import pytest

from infinishim.routing.ledger.records import read_ledgers
from support.native import compile_in, line_of


@pytest.fixture(scope="module")
def loading(mock):
    compile_in(mock, "loading.cc", "-rdynamic", "-ldl", "-o", "loading")
    return mock / "loading"


def counts(tmp_path):
    return {each.line: each.figures.calls for each in read_ledgers(tmp_path / ".infinishim").records}


def test_child_that_inherits_the_loaders_lock_is_recorded_and_exits(loading, mock, record, tmp_path):
    assert record(loading, mock / "libscenes.so", "program_holds").returncode == 0
    assert counts(tmp_path) == {line_of("decode"): 15, line_of("small pages"): 1}


def test_recorder_leaves_no_child_with_the_loaders_lock_held(loading, mock, record, tmp_path):
    assert record(loading, mock / "libscenes.so", "recorder_holds").returncode == 0
    assert counts(tmp_path) == {line_of("first short form"): 5, line_of("second short form"): 2}


def test_libraries_replaced_after_loading_are_still_called_and_give_no_lines(loading, mock, record, tmp_path):
    for name in ("libscenes.so", "libmock.so"):
        shutil.copy(mock / name, tmp_path)
    shutil.copy(mock / "libmock.so", tmp_path / "rebuilt.so")
    done = record(loading, tmp_path / "libscenes.so", "replaced", "rebuilt.so", "libmock.so")
    assert (done.returncode, counts(tmp_path)) == (0, {0: 15})
    assert "libscenes.so gives no source lines: it has changed since it ran" in done.stderr


@pytest.mark.parametrize("options", [["-no-pie"], ["-pie"], ["-Wl,-z,noseparate-code"], ["-Wl,-Ttext=0x800000"]])
def test_line_is_found_however_the_program_is_laid_out(options, mock, record, tmp_path):
    program = tmp_path / "my engine"
    compile_in(mock, "scenes.o", *options, "-o", program, "-L.", "-lmock", f"-Wl,-rpath,{mock}")
    record(program, "decode")
    assert counts(tmp_path) == {line_of("decode"): 15}
