"""`install(flash_attn=True)`, beside a simulated flash-attn."""

import importlib
import importlib.metadata
import os
import subprocess
import sys
from unittest import mock

import pytest

from infinishim.canonical.providers import registry
from infinishim.compat import flash_attn, install, uninstall
from infinishim.compat.children import install_in_children


def loaded():
    return [name for name in sys.modules if name.startswith("flash_attn")]


@pytest.fixture(autouse=True)
def _simulated_package(tmp_path, monkeypatch, fresh_router):
    (tmp_path / "flash_attn" / "cute").mkdir(parents=True)
    (tmp_path / "flash_attn" / "__init__.py").write_text("__version__ = '2.8.1'\nflash_attn_with_kvcache = None\n")
    for name in ("flash_attn/cute/__init__.py", "flash_attn/cute/interface.py", "flash_attn/mha.py"):
        (tmp_path / name).touch()
    (tmp_path / "flash_attn_2_cuda.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    before = {name: sys.modules.pop(name) for name in loaded()}
    with mock.patch.dict(os.environ):
        yield
        uninstall()
    for name in loaded():
        del sys.modules[name]
    sys.modules.update(before)


def test_the_import_is_left_alone_by_default():
    install()
    assert importlib.import_module("flash_attn").__version__ == "2.8.1"
    assert registry.status("fa2").version == "flash-attn 2.8.1"


def test_the_package_and_its_modules_are_the_stand_ins_until_uninstalled():
    install(flash_attn=True)
    install()
    for name in ("", ".bert_padding", ".flash_attn_interface", ".layers.rotary"):
        assert importlib.import_module(f"flash_attn{name}").__name__ == f"infinishim.compat.flash_attn{name}"
    with pytest.raises(ModuleNotFoundError, match=r"flash_attn\.mha"):
        importlib.import_module("flash_attn.mha")
    uninstall()
    assert importlib.import_module("flash_attn").__version__ == "2.8.1"


def test_libraries_that_ask_for_the_version_first_find_it():
    install(flash_attn=True)
    assert importlib.util.find_spec("flash_attn") is not None
    assert importlib.metadata.version("flash-attn") == importlib.metadata.version("flash_attn") == "2.8.3"
    assert "flash_attn" in importlib.metadata.packages_distributions()["flash_attn"]


def test_fa2_does_not_take_the_stand_in_for_flash_attn():
    install(flash_attn=True)
    assert "stand-in" in registry.status("fa2").problem


def test_fa2_does_not_take_a_stand_in_that_was_put_there_by_hand():
    sys.modules["flash_attn"] = flash_attn
    assert "stand-in" in registry.status("fa2").problem


def test_flash_attention_4_stays_itself(tmp_path):
    install(flash_attn=True)
    assert importlib.import_module("flash_attn.cute.interface").__file__.startswith(str(tmp_path))


def test_installing_late_warns_and_uninstalling_restores():
    real = importlib.import_module("flash_attn")
    with pytest.warns(RuntimeWarning, match="imported before") as caught:
        install(flash_attn=True)
    assert caught[0].filename == __file__
    assert importlib.import_module("flash_attn") is flash_attn
    uninstall()
    assert importlib.import_module("flash_attn") is real


@pytest.mark.parametrize("asked", [False, True])
def test_children_follow_and_start_without_torch(asked):
    install_in_children(flash_attn=asked)
    code = (
        "import sys, importlib.util as u; s = u.find_spec('flash_attn'); print(s and s.origin, 'torch' in sys.modules)"
    )
    answer = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert (os.path.join("compat", "flash_attn") in answer, answer.split()[-1]) == (asked, "False")
