"""Record, audit, rewrite and rebuild a copy of engine.cc, against a simulator of InfiniOps.

Usage: python examples/engine/demo.py FOLDER
"""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

from simulator import build

BLOCK_SIZES = ("16", "256")
"""Upstream's FlashAttention takes only the second."""


def infinishim(*arguments: str) -> None:
    print(f"\n$ infinishim {' '.join(arguments)}", flush=True)
    subprocess.run([sys.executable, "-m", "infinishim.cli", *arguments], check=True)


def compile_engine() -> None:
    build.link(Path("infiniops"), Path("engine"), "-g", "src/engine.cc")


def generate(block_size: str) -> tuple[str, Counter[str]]:
    """The engine's tokens, and the operators that it called."""
    environment = {**os.environ, "INFINI_OPS_TRACE_CALLS": "1"}
    done = subprocess.run(["./engine", block_size], env=environment, capture_output=True, text=True, check=True)
    return done.stdout, Counter(re.findall(r'"operator_name": "(\w+)"', done.stderr))


def main(folder: Path) -> int:
    if not build.compiler():
        print("The C++ engine is skipped: it needs a compiler, in $CXX or as `c++`.")
        return 0
    if folder.exists():
        print(f"{folder} exists; needs the name of a new folder", file=sys.stderr)
        return 2
    (folder / "src").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("engine.cc"), folder / "src")
    print(f"Building a C++ engine and a simulator of InfiniOps in {folder}", flush=True)
    os.chdir(folder)
    build.install(Path("infiniops"))
    compile_engine()
    before = {size: generate(size)[0] for size in BLOCK_SIZES}

    infinishim("run", "--native", "--ledger", "ledger", "./engine", BLOCK_SIZES[0])
    infinishim("audit", "src", "--ledger", "ledger", "--target", "infiniops")
    infinishim("migrate", "src", "--guard", "--write")

    print("\nRebuilt:")
    compile_engine()
    for size, expected in before.items():
        tokens, calls = generate(size)
        if tokens != expected:
            print(f"With blocks of {size} the tokens changed:\n{expected}{tokens}", file=sys.stderr)
            return 1
        print(f"  blocks of {size}: the same tokens, from {', '.join(calls)}")
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
