import cProfile
import os
import pstats
import shutil
import subprocess
from pathlib import Path

import pytest

from infinishim.compat import install, uninstall
from support.project import DECODE, HEADER, command, decodes

OPS = "from infini import ops\n"

EDITS = {
    "only the name": (
        f"{OPS}ops.relu_infinilm( *pair,\n   stream = s )  # why\n",
        f"{OPS}ops.relu( *pair,\n   stream = s )  # why\n",
    ),
    "comments between arguments": (
        f"{OPS}if a:\n\tops.zeros_infinilm(  # one\n\t\t# two\n\t\tx,  # three\n\t\tout=y,\n\t\t# four\n\t)  # five\n",
        f"{OPS}if a:\n\tops.fill(  # one\n\t\t# two\n\t\tx,  # three\n\t\t0.0,\n\t\tout=y,\n\t\t# four\n\t)  # five\n",
    ),
    "inside an expression": (
        f"{OPS}é = lambda: ops.gelu_infinilm(x, a if b else c, y); ops.rearrange_infinilm(x, y)",
        f'{OPS}é = lambda: ops.gelu(x, (a if b else c) or "none", y); ops.copy(x, False, y)',
    ),
    "getattr": (f"{OPS}getattr(ops, 'relu_infinilm')(x, y)\n", f"{OPS}getattr(ops, 'relu')(x, y)\n"),
    "imported names": (
        "from infini.ops import gelu_infinilm as g, gelutanh_infinilm, add\ng(x, 'none', y)\ngelutanh_infinilm(x, y)\n",
        "from infini.ops import gelu, add\ngelu(x, 'none', y)\ngelu(x, \"tanh\", y)\n",
    ),
    "one import to a line": (
        "from infini.ops import (\n    relu,\n    relu_infinilm,\n)\nrelu_infinilm(x, y)\n",
        "from infini.ops import (\n    relu,\n)\nrelu(x, y)\n",
    ),
    "imports that are there already": (
        "from infini.ops import relu_infinilm as a, relu_infinilm as b, relu, relu_infinilm as c\na(x); b(x); c(x)",
        "from infini.ops import relu\nrelu(x); relu(x); relu(x)",
    ),
    "a name that is taken": (
        "import copy\nfrom infini.ops import rearrange_infinilm\nrearrange_infinilm(x, y)\n",
        "import copy\nfrom infini.ops import copy as infini_copy\ninfini_copy(x, False, y)\n",
    ),
    "an import that is still needed": (
        "from infini.ops import relu_infinilm\nrelu_infinilm(x, y)\nrun(relu_infinilm)\n",
        "from infini.ops import relu, relu_infinilm\nrelu(x, y)\nrun(relu_infinilm)\n",
    ),
    "a name over two lines": (
        f"{OPS}(ops  # why\n .zeros_infinilm)(x, y)\n",
        f"{OPS}(ops  # why\n .fill)(\n    x, 0.0, y\n)\n",
    ),
    "a star": (
        "from infini.ops import *\nrelu_infinilm(x, y)\n",
        "from infini.ops import relu\nfrom infini.ops import *\nrelu(x, y)\n",
    ),
}


@pytest.mark.parametrize(("before", "after"), EDITS.values(), ids=EDITS)
def test_rewrite_reads_as_expected_and_a_second_run_changes_nothing(project, before, after):
    project.write("a.py", before.encode())
    project.migrate("--write")
    assert project.read("a.py") == after
    assert project.migrate("--check").exit_code == 0


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=repr)
@pytest.mark.parametrize(("encoding", "word"), [("utf-8-sig", "é"), ("gbk", "中文"), ("latin-1", "café")])
def test_encoding_line_ends_and_permissions_survive(project, encoding, word, newline):
    def module(call):
        cookie = "" if "utf" in encoding else f"# coding: {encoding}"
        return f"{cookie}\n{OPS}\f\nf('{word}'); ops.{call}".replace("\n", newline).encode(encoding)

    path = project.write("a.py", module(f"zeros_infinilm(\n    x,  # {word}\n    y,\n)"))
    path.chmod(0o751)
    project.migrate("--write")
    assert path.read_bytes() == module(f"fill(\n    x,  # {word}\n    0.0,\n    y,\n)")
    assert path.stat().st_mode & 0o777 == 0o751 and os.listdir(project.root) == ["a.py"]


@pytest.mark.parametrize(
    ("source", "code"),
    [
        (DECODE, "unseen"),
        ("ops.kv_caching_infinilm(k, v, past, kc, vc)", "unseen"),
        ("ops.random_sample_infinilm(x, r, p, k, t, y)", "changes-results"),
        ("ops.zeros_infinilm(*pair)", "star-arguments"),
        ("ops.zeros_infinilm(x)", "signature"),
        ("ops.zeros_infinilm(x, y, out=z)", "signature"),
        ("ops.zeros_infinilm((y := f()), y)", "side-effect"),
        ("ops.zeros_infinilm(x, y, implementation_index=i)", "implementation-index"),
        ("ops.ZerosInfinilm(x, y)", "class"),
        ("run(ops.zeros_infinilm)", "reference"),
        ("f = ops.zeros_infinilm\nf(x, y)", "alias"),
        ("if a: ops = other\nops.zeros_infinilm(x, y)", "ambiguous"),
        ("if hasattr(ops, 'zeros_infinilm'): ops.zeros_infinilm(x, y)", "probed"),
        ("if getattr(ops, 'zeros_infinilm', None): ops.zeros_infinilm(x, y)", "probed"),
        ("if 'zeros_infinilm' in dir(ops): ops.zeros_infinilm(x, y)", "probed"),
        ("ops.zeros_infinilm = timed\nops.zeros_infinilm(x, y)", "probed"),
        ("with mock.patch.object(ops, 'zeros_infinilm'): ops.zeros_infinilm(x, y)", "probed"),
        ("ops.gelu_infinilm(x, (''  # exact\n ''), y)", "comment"),
        ("def f(len): ops.conv_infinilm(x, w, None, p, s, d, 1, y)", "name-taken"),
        ("if a: \\\nops.conv_infinilm(x, w, None, f(), g(), h(), 1, y)", "needs-statement"),
        ("ops.zeros_infinilm(x, y)  # infinishim: ignore", "excused"),
        ("ops.zeros_infinilm(x, ops.zeros_infinilm(x, y) or y)", "nested"),
        ("lambda: ops.conv_infinilm(x, w, None, f(), g(), h(), 1, y)", "needs-statement"),
        ("import infinicore\ninfinicore.paged_caching(kc, vc, k, v, slots)", "stream"),
        ("from infinishim import legacy\nlegacy.zeros_infinilm(x, y)", "direct-fallback"),
    ],
)
def test_a_site_left_alone_is_listed_with_its_reason(project, source, code):
    project.write("a.py", OPS + source)
    result = project.migrate("--write")
    assert project.read("a.py") == OPS + source
    assert result.exit_code == 0 and f"[{code}]" in result.stderr


WRITE = "k, kc, slots, s = torch.ones(1, 2, 8), torch.ones(4, 2, 3, 8), torch.tensor([1]), 0\n"
CACHE = "ops.paged_caching_infinilm(k, k, slots, kc, kc.clone()"
BATCH = "from infinishim.compat import infinicore\nb = Batch([1], [5], page_size=256)\n"


@pytest.mark.parametrize(
    ("source", "code"),
    [
        (f"for size in 256, 16:\n b = Batch([1], [5], page_size=size)\n {DECODE}", "block-size"),
        (f"{BATCH}{DECODE} if b else {DECODE}", "shared-line"),
        (f"{WRITE}{CACHE}, stream=s)", "stream"),
        (f"{WRITE}def f(torch): {CACHE})\nf(0)", "name-taken"),
        (f"{WRITE}def f():\n {CACHE})\n import torch\nf()", "name-taken"),
        (f"{WRITE}{BATCH}k = infinicore.from_torch(k)\n{CACHE})", "tensor-type"),
        (
            "k, kc = torch.ones(1, 2, 1, 8), torch.ones(1, 2, 8, 4).mT\n"
            "ops.kv_caching_infinilm(k, k, torch.tensor([1]), kc, kc.clone())",
            "last-stride",
        ),
        (
            "k, kc = torch.ones(1, 2, 1, 8), torch.ones(1, 2, 4, 8)\n"
            "ops.kv_caching_infinilm(k, k[..., :4], torch.tensor([1]), kc, kc[..., :4].clone())",
            "value-dim",
        ),
    ],
)
def test_a_recorded_site_is_left_alone_unless_every_call_is_known_to_fit(project, source, code):
    project.write("a.py", HEADER + source)
    project.run("a.py")
    result = project.migrate("--check")
    assert result.exit_code == 0 and f"[{code}]" in result.stderr


def test_torch_is_imported_where_a_rewrite_needs_it(project):
    source = '"""Doc."""\nfrom infinishim.compat.infini import ops\nif False:\n    import torch\n'
    project.write("a.py", f"{source}[{CACHE})]\n")
    exec("import torch\n" + WRITE, given := {})
    del given["torch"]
    project.run("a.py", **given)
    project.migrate("--write")
    assert project.read("a.py").splitlines()[2] == "import torch"
    assert "torch" in project.run("a.py", **given)


def test_a_decode_on_infinicore_tensors_gives_the_same_answer_after_its_rewrite(project):
    wrapped = "q, kc, vc, out = map(infinicore.from_torch, (b.q, b.k_cache, b.v_cache, b.out))\n"
    call = "ops.paged_attention_infinilm(q, kc, vc, b.table, b.lens, None, b.scale, out)"
    project.write("a.py", f"{HEADER}torch.manual_seed(0)\n{BATCH}{wrapped}{call}")
    before = project.run("a.py")["b"].out
    assert "Rewrote 1 site" in project.migrate("--write").stderr
    assert project.run("a.py")["b"].out.equal(before)


def test_an_old_ledger_does_not_vouch_for_the_site_that_moved_into_a_rewritten_ones_place(project):
    project.write("a.py", decodes(("page_size=256", 1), ("", 1)))
    project.run("a.py")
    assert "1 site in 1 file; 1 left alone" in project.migrate("--write").stderr
    assert project.migrate("--check").exit_code == 0


def test_a_ledger_does_not_vouch_for_a_call_that_was_edited_in_place(project):
    project.write("a.py", decodes(("page_size=256", 1)))
    project.run("a.py")
    project.write("a.py", decodes(("page_size=16", 1)))
    result = project.migrate("--check")
    assert result.exit_code == 0 and "[edited]" in result.stderr


@pytest.mark.parametrize(
    ("user", "imports"),
    [
        ("from .layers import move", "copy, rearrange_infinilm as move"),
        ("import pkg.layers as m\nm.move(x, y)", "copy, rearrange_infinilm as move"),
        ("patch('pkg.layers.move')", "rearrange_infinilm as move"),
        ("from . import layers\nsetattr(layers, 'move', f)", "rearrange_infinilm as move"),
        ("from layers import *\nmove(x, y)", "copy, rearrange_infinilm as move"),
        ("import copy\nfrom layers import *\ncopy.copy(x)", "copy as infini_copy"),
        ("import copy, layers\nfrom other import move\nmove(copy.copy(layers))", "copy"),
    ],
)
def test_names_that_another_module_relies_on_keep_their_meaning(project, user, imports):
    project.write("layers.py", "from infini.ops import rearrange_infinilm as move\nmove(x, y)\n")
    project.write("user.py", user)
    project.migrate("--write")
    assert project.read("layers.py").splitlines()[0] == f"from infini.ops import {imports}"


def test_a_package_keeps_the_old_name_for_those_who_import_it_from_there(project):
    project.write("pkg/__init__.py", "from infini.ops import relu_infinilm\nrelu_infinilm(x, y)\n")
    project.migrate("--write")
    assert project.read("pkg/__init__.py") == "from infini.ops import relu, relu_infinilm\nrelu(x, y)\n"


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_by_default_nothing_is_written_and_stdout_is_a_patch(project):
    before, after = EDITS["inside an expression"]
    project.write("src/a.py", before)
    result = project.migrate("--check")
    assert result.exit_code == 1 and project.read("src/a.py") == before
    subprocess.run(["git", "apply"], input=result.stdout_bytes, cwd=project.root, check=True)
    assert project.read("src/a.py") == after


def test_a_full_disk_changes_no_file(project, monkeypatch):
    before = EDITS["getattr"][0]
    for name in ("a.py", "b.py"):
        project.write(name, before)
    outcomes = iter([None, OSError(28, "No space left on device")])

    def fsync(descriptor):
        if error := next(outcomes):
            raise error

    monkeypatch.setattr(os, "fsync", fsync)
    result = project.migrate("--write")
    assert result.exit_code == 2 and "b.py cannot be written: No space" in result.stderr
    assert [project.read(name) for name in os.listdir(project.root)] == [before, before]


def test_the_guide_takes_the_example_to_no_legacy_calls_and_the_same_tokens(project, monkeypatch, capsys):
    pytest.importorskip("transformers")
    project.write("generate.py", (Path(__file__).parents[2] / "examples" / "generate.py").read_bytes())

    def generate(ledger, *options):
        project.ledger = project.root.parent / ledger
        monkeypatch.setattr("sys.argv", ["", "--random-weights", "--max-new-tokens=3", "--device=cpu", *options, "Hi"])
        install()
        try:
            project.run("generate.py")
        finally:
            uninstall()
        return capsys.readouterr().out

    generate("first", "--index-dtype=int64")
    [remedy] = project.report("--target", "infiniops")["remedies"]
    assert remedy["changes"] == ["allocate the cache with block_size=256", "build the index tensors as int32"]
    tokens = generate("second", "--page-size=256")
    assert "Rewrote 3 sites in 1 file; 0 left alone" in project.migrate("--write").stderr
    assert generate("third", "--page-size=256") == tokens
    assert "No legacy call sites" in command("audit", project.root, "--ledger", project.ledger).stdout


@pytest.mark.parametrize(
    "site",
    [
        "zeros_infinilm(x, y)\n",
        "class C$:\n def go(self):\n  if a: ops.relu_infinilm(x, y)\n def back(self): ops.relu(self.go(), y)\n",
    ],
    ids=["statements", "classes"],
)
def test_work_is_linear_in_the_number_of_sites(project, site):
    def steps(sites):
        text = "".join(site.replace("$", str(number)) for number in range(sites))
        project.write("a.py", f"{OPS}from infini.ops import zeros_infinilm\n{text}")
        with cProfile.Profile() as profile:
            assert f"Would rewrite {sites} site" in project.migrate().stderr
        return pstats.Stats(profile).total_calls

    _, fixed = steps(1), steps(1)
    assert steps(101) - fixed < 10.5 * (steps(11) - fixed)
