"""Other vendors' machines, imitated on this one."""

import sys
import types

import pytest
import torch
from typer.testing import CliRunner

from infinishim.canonical import attention
from infinishim.canonical.providers import Platform, registry
from infinishim.cli.main import build
from infinishim.dispatch import arguments, detect, dispatcher
from infinishim.routing.route import ROUTES
from support import cann_simulator

_platform_of = detect.platform_of


def _forget():
    _platform_of.cache_clear()
    registry.forget()
    dispatcher._reported.clear()
    for operator in (
        *(route.dispatcher for route in ROUTES.values()),
        attention._KVCACHE,
        attention._VARLEN,
        attention._WRITE,
    ):
        operator.clear_cache()


@pytest.fixture(autouse=True)
def forget():
    """Plans, platforms and plugins are remembered per process. The value forgets them again when called."""
    _forget()
    yield _forget
    _forget()


@pytest.fixture
def pretend(monkeypatch):
    """A function that makes every tensor seem to be on a platform."""

    def patch(platform):
        for module in (arguments, detect):
            monkeypatch.setattr(module, "platform_of", lambda device: platform)

    return patch


@pytest.fixture
def cann(monkeypatch, pretend):
    """An Ascend machine, with the simulator as its `torch_npu`. The value lists the calls that reach it."""
    pretend(Platform("ascend", "npu"))
    monkeypatch.setitem(sys.modules, "torch_npu", cann_simulator.torch_npu)
    npu = types.SimpleNamespace(is_current_stream_capturing=lambda: False)
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    monkeypatch.setattr(torch.amp, "is_autocast_available", lambda device_type: False)  # torch knows no "npu"
    yield cann_simulator.calls
    cann_simulator.calls.clear()


@pytest.fixture
def info():
    """A function that runs `infinishim info` on the CPU, and adds `rows`: each table row by its first cell."""

    def run(*options):
        result = CliRunner().invoke(build(("info",)), ["info", "--device", "cpu", *options], catch_exceptions=False)
        lines = [line.strip("|").split("|") for line in result.stdout.splitlines() if line.startswith("|")]
        result.rows = {name.strip(): [cell.strip() for cell in cells] for name, *cells in lines[2:]}
        return result

    return run


@pytest.fixture
def install(monkeypatch, tmp_path):
    """A function that registers an entry point as an installer would, in a folder on `sys.path`."""
    monkeypatch.syspath_prepend(tmp_path)
    modules = []

    def register(name, source):
        module = f"plugin_{name}"
        modules.append(module)
        (tmp_path / f"{module}.py").write_text(source)
        folder = tmp_path / f"{module}-1.0.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        (folder / "entry_points.txt").write_text(f"[infinishim.providers]\n{name} = {module}:PROVIDER\n")
        _forget()

    yield register
    for module in modules:
        sys.modules.pop(module, None)
