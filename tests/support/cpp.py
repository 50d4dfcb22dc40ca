"""C++ programs linked to the simulator of InfiniOps in examples/engine, which is built once a process."""

import atexit
import functools
import os
import re
import runpy
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

ENGINE = Path(__file__).parents[2] / "examples/engine"
_BUILD = runpy.run_path(str(ENGINE / "simulator/build.py"))

needs_compiler = pytest.mark.skipif(not _BUILD["compiler"](), reason="needs a C++ compiler")


@functools.cache
def library():
    """The folder of include/ and libinfiniops.so."""
    prefix = Path(tempfile.mkdtemp(prefix="simulated-infiniops-"))
    atexit.register(shutil.rmtree, prefix, ignore_errors=True)
    _BUILD["install"](prefix)
    return prefix


def compile_program(program, *sources_and_options):
    _BUILD["link"](library(), program, *sources_and_options)
    return program


def run_traced(program, *args, input=""):
    """What a program printed, and the operators that it called."""
    environment = {**os.environ, "INFINI_OPS_TRACE_CALLS": "1"}
    done = subprocess.run([program, *args], env=environment, input=input, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout, re.findall(r'"operator_name": "(\w+)"', done.stderr)
