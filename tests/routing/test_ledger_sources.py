"""Calls vouch for the text that made them, and never for what the file holds by then."""

import importlib
import sys

import pytest

from infinishim.routing.ledger.counting import LEDGER
from infinishim.routing.ledger.records import EDITED, read_ledgers, source_digest

OLD = """\
import torch
from infinishim.compat.infini import ops

def inputs():
    return torch.ones(2)

def step():
    ops.relu_infinilm(inputs(), torch.empty(2))
"""
EDITS = {
    "at the site": OLD.replace("empty(2)", "zeros(2)"),
    "elsewhere": OLD.replace("ones(2)", "ones(4)[::2]"),
    "half saved": OLD[:70],
}


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "edited_model.py").write_text(OLD)
    yield tmp_path / "edited_model.py"
    sys.modules.pop("edited_model", None)


def sources(tmp_path):
    LEDGER.flush()
    return [record.source for record in read_ledgers(tmp_path / "ledger").records]


@pytest.mark.parametrize("edit", [*EDITS, "removed"])
def test_edit_between_import_and_first_call_leaves_the_old_digest(edit, file, ledger, tmp_path):
    module = importlib.import_module("edited_model")
    file.write_text(EDITS[edit]) if edit in EDITS else file.unlink()
    module.step()
    assert sources(tmp_path) == [source_digest(OLD.encode())]


@pytest.mark.parametrize("edit", ["at the site", "half saved"])
def test_code_whose_text_is_lost_vouches_for_none(edit, file, ledger, tmp_path):
    scope = {}
    exec(compile(OLD, str(file), "exec"), scope)
    file.write_text(EDITS[edit])
    scope["step"]()
    assert sources(tmp_path) == [EDITED]


def test_reloaded_code_vouches_for_the_new_text(file, ledger, tmp_path):
    module = importlib.import_module("edited_model")
    file.write_text(EDITS["elsewhere"])
    importlib.reload(module).step()
    assert sources(tmp_path) == [source_digest(file.read_bytes())]
