"""examples/engine, as `make demo` runs it."""

import os
import subprocess
import sys

from support.cpp import ENGINE, needs_compiler


def demo(folder, **variables):
    command = [sys.executable, ENGINE / "demo.py", folder]
    done = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return " ".join(done.stdout.split())


def test_without_a_compiler_the_demo_says_so_and_succeeds(tmp_path):
    assert "skipped: it needs a compiler" in demo(tmp_path / "demo", CXX="no-such-compiler")
    assert not (tmp_path / "demo").exists()


@needs_compiler
def test_demo_records_audits_rewrites_and_rebuilds(tmp_path):
    said = demo(tmp_path / "demo")
    assert "block size is 16; needs a multiple of 256" in said
    rest = "SiluAndMul, Gelu"
    assert f"blocks of 16: the same tokens, from ReshapeAndCacheFlash, PagedAttentionInfinilm, {rest}" in said
    assert f"blocks of 256: the same tokens, from ReshapeAndCacheFlash, FlashAttnWithKvcache, {rest}" in said
