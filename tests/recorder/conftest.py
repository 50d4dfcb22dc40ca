import os
import shutil
import subprocess
import sys

import pytest

from support.native import build_mock


@pytest.fixture(scope="session")
def mock(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which(os.environ.get("CXX", "c++").split()[0]):
        pytest.skip("needs Linux and a C++ compiler")
    return build_mock(tmp_path_factory.mktemp("mock"))


@pytest.fixture
def start(tmp_path, tmp_path_factory):
    """Starts `infinishim run --native`, which records into tmp_path/.infinishim."""

    def call(*words, **variables):
        environment = {name: value for name, value in os.environ.items() if "INFINISHIM" not in name}
        environment |= {"XDG_CACHE_HOME": str(tmp_path_factory.getbasetemp() / "cache"), **variables}
        command = [sys.executable, "-m", "infinishim.cli", "run", "--native", *map(str, words)]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=pipe, stderr=pipe, text=True)

    return call


@pytest.fixture
def record(start):
    """As `start`, to the end. Runs of spaces and line breaks in its messages become one space."""

    def call(*words, **variables):
        process = start(*words, **variables)
        output, messages = process.communicate(timeout=200)
        return subprocess.CompletedProcess(words, process.returncode, output, " ".join(messages.split()))

    return call
