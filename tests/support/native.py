"""Build the mock of upstream's C++ libraries, and programs that call it."""

import shutil
import subprocess
from pathlib import Path

from infinishim.recorder.building import compiler

MOCK = Path(__file__).parents[1] / "recorder" / "mock"
INLINE, VECTORS = 8, 1
"""How the mock lays out `infini::ops::Tensor`: as InfiniRT does now, or as it did."""


def line_of(comment):
    lines = (MOCK / "scenes.cc").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"// {comment}"))


def compile_in(folder, *arguments):
    subprocess.run([*compiler(), "-std=c++17", "-fPIC", "-pthread", *arguments], cwd=folder, check=True)


def build_mock(folder, layout=INLINE, *options):
    """In `folder`: the sources, libmock.so, and the scenes as the program `engine` and as libscenes.so."""
    shutil.copytree(MOCK, folder, dirs_exist_ok=True)
    linked = ("-L.", "-lmock", "-Wl,-rpath,$ORIGIN")
    compile_in(folder, f"-DLAYOUT={layout}", *options, "-O0", "-g1", "-shared", "library.cc", "-o", "libmock.so")
    compile_in(folder, f"-DLAYOUT={layout}", *options, "-g1", "-c", "scenes.cc")
    compile_in(folder, "scenes.o", "-o", "engine", *linked)
    compile_in(folder, "scenes.o", "-shared", "-o", "libscenes.so", *linked)
    return folder
