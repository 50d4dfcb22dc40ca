"""Whatever may hold a legacy call is a site, or is named in a notice."""

import cProfile
import json
import os
import pstats
import subprocess
import time
import tracemalloc

import pytest

from infinishim.audit.scan import scan

CALL = "from infini import ops\nops.relu_infinilm(x, y)\n"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"
ARGUMENTS = "(q, k, v, table, lens)"


def git(project, *args):
    subprocess.run(["git", "-C", project.root, *args], check=True, capture_output=True)


def notices(project):
    return project.report()["notices"]


def notebook(*cells, as_lists=True, indent=1, **metadata):
    listed = [
        {
            "cell_type": "markdown" if cell.startswith("# Title") else "code",
            "outputs": [{"text": ["ops.gelu_infinilm(printed)"]}],
            "source": cell.splitlines(keepends=True) if as_lists else cell,
        }
        for cell in cells
    ]
    return json.dumps({"cells": listed, "metadata": metadata, "nbformat": 4}, indent=indent).encode()


@pytest.mark.parametrize("name", ["bin/serve", "serve-1.2", "hook.cgi", "job.txt", "a.out"])
@pytest.mark.parametrize(
    "first", ["#!/usr/bin/python3.11", "\ufeff#!/usr/bin/env python\r", "#!/usr/bin/env -S uv run --script"]
)
def test_script_is_known_by_its_first_line(project, name, first):
    project.write(name, f"{first}\n{CALL}")
    assert project.sites("path", "line") == [(name, 3)]


@pytest.mark.parametrize(
    "name",
    [
        "run.sh",
        "SConstruct",
        "fast.pyx",
        "kernel.cc.in",
        "layer.py.j2",
        "model.yaml",
        "app.wsgi",
        "ops.def",
        "CMakeLists.txt",
        "pixi.toml",
    ],
)
def test_code_in_another_language_that_names_an_operator_gets_a_notice(project, name):
    project.write(name, CALL)
    project.write(f"clean/{name}", "the rope of a random_sample\n")
    project.write("README.md", CALL)
    project.write("program", b"\x7fELF\0relu_infinilm")
    project.write("a.py", "")
    assert notices(project) == [f"{name} names relu_infinilm, and is neither Python nor C++; not counted"]


@pytest.mark.parametrize(
    ("name", "content", "is_named"),
    [
        ("model.json", '{"activation": "infini.ops.relu_infinilm"}', True),
        ("baseline.json", '{"operator": "relu_infinilm", "text": "from infini.ops import relu_infinilm"}', False),
        ("pyproject.toml", 'attention = "infinicore:paged_attention"', True),
        ("vendor.patch", "+ops.relu_infinilm(x, y)\n", True),
        ("migrate.diff", "-ops.relu_infinilm(x, y)\n+ops.relu(x, y)\n", False),
        ("tool", f"#!/usr/bin/python\n{CALL}".encode("utf-16"), True),
        ("job.txt", "#!/bin/sh\npython -c 'ops.relu_infinilm(x, y)'\n", True),
        ("notes.txt", CALL, False),
        ("load.rs", 'lib.get(b"_ZN6infini3ops12ReluInfinilm4CallEv")', True),
        ("lost.pyc", b"\xa7\r\r\n\0", True),
        ("a.pyc", b"\xa7\r\r\n\0", False),
        ("__pycache__/old.cpython-311.pyc", b"\xa7\r\r\n\0", False),
        *((name, POINTER, True) for name in ("b.py", "b.cc", "b.ipynb", "b.pyx")),
        ("weights.bin", POINTER, False),
        ("app.pyz", b"PK\3\4\0", True),
        ("weights.gguf", b"GGUF" * 100 + b"\0", False),
        ("run.sh", "python -c 'ops.relu_infinilm(x, y)'  # infinishim: ignore\n", False),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 16 else "",
)
def test_other_files_are_named_only_if_they_can_lead_to_a_call(project, name, content, is_named):
    project.write("a.py", "")
    project.write(name, content)
    report = project.report()
    assert [each.partition(" ")[0] for each in report["notices"]] == [name] * is_named and report["done"] != is_named


def test_submodule_that_is_not_checked_out_is_named(project):
    project.write(".gitmodules", "".join(f'[submodule "{each}"]\r\n\tpath = deps/{each}\r\n' for each in "abcd"))
    project.write("deps/a/a.py", "")
    (project.root / "deps/b").mkdir()
    assert project.report("--exclude", "d/")["notices"] == [
        "2 submodules not checked out, so not scanned: deps/b, deps/c"
    ]


def test_sparse_checkout_is_not_done(project):
    project.write("kept/a.py", "")
    project.write("absent/a.py", CALL)
    git(project, "init")
    git(project, "add", ".")
    git(project, "-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "-m", "a")
    git(project, "sparse-checkout", "set", "kept")
    report = project.report()
    assert not report["done"] and "sparse checkout" in report["notices"][0]
    git(project, "sparse-checkout", "disable")
    assert notices(project) == []


CELLS = [
    "# Title\nops.sigmoid_infinilm(prose)",
    "%matplotlib inline\n!pip install \\\n  infini\nfrom infini import ops\nfiles = !ls",
    "",
    "x = 1\nops.relu_infinilm(x,\n    y)",
    "%%time\nfor _ in range(3):\n    %timeit -n 10 ops.gelutanh_infinilm(x, y)\nops?",
    "await ready()\nops.zeros_infinilm(x, y)  # infinishim: ignore\n",
]


@pytest.mark.parametrize("options", [{}, {"as_lists": False}, {"indent": None}], ids=str)
def test_notebook_is_scanned_by_cell(project, options):
    lines = project.write("a.ipynb", notebook(*CELLS, **options)).read_text().split("\n")
    assert project.sites("operator", "cell", "cell_line", "column", "excused") == [
        ("relu_infinilm", 4, 2, 1, False),
        ("gelutanh_infinilm", 5, 3, 19, False),
        ("zeros_infinilm", 6, 2, 1, True),
    ]
    assert all(operator in lines[line - 1] for operator, line in project.sites("operator", "line"))
    assert notices(project) == [] and "a.ipynb:cell 4:2" in project.audit().stdout


def test_notebook_fails_the_baseline_and_is_never_rewritten(project, tmp_path):
    project.write("a.py", "")
    project.audit("--write-baseline", tmp_path / "b.json")
    path = project.write("a.ipynb", notebook(CALL))
    assert project.audit("--baseline", tmp_path / "b.json").exit_code == 1
    assert "cell 1 of a notebook" in project.migrate("--write").stderr
    assert path.read_bytes() == notebook(CALL)


def test_migrate_keeps_an_import_that_a_notebook_takes_from_a_module(project):
    project.write("a.py", "from infini.ops import relu_infinilm\nrelu_infinilm(x, y)\n")
    project.write("b.ipynb", notebook("%time 1\nfrom a import relu_infinilm\nrelu_infinilm(x, y)"))
    project.migrate("--write")
    assert "relu_infinilm" in project.read("a.py").partition("\n")[0]


def test_what_a_notebook_holds_beside_python_is_named(project):
    project.write("bash.ipynb", notebook("1", f"%%bash\npython - <<E\n{CALL}E", "!python -c 'ops.gelu_infinilm()'"))
    project.write("broken.ipynb", notebook(CALL, "def (:", "ops.gelu_infinilm(x"))
    project.write("cpp.ipynb", notebook("ReluInfinilm::Call(x);", kernelspec={"language": "C++17"}))
    project.write("merge.ipynb", b"<<<<<<< ours\n" + notebook(CALL))
    project.write("pointer.ipynb", "oid sha256:4d7a\n")
    report = project.report()
    assert [site["path"] for site in report["sites"]] == ["broken.ipynb"]
    assert [(each["path"], each["reason"][:22]) for each in report["unreadable"]] == [
        ("broken.ipynb", "syntax error in cell 3"),
        ("merge.ipynb", "not JSON on line 1: Ex"),
    ]
    for name, words in [("bash", "cell 2"), ("bash", "cell 3"), ("cpp", "ReluInfinilm"), ("pointer", "not JSON")]:
        assert any(each.startswith(name) and words in each for each in report["notices"])


def test_large_outputs_do_not_make_a_notebook_unreadable(project):
    project.write("a.ipynb", notebook(CALL).replace(b"printed", b"A" * (9 << 20)))
    assert project.sites("cell") == [(1,)]


def test_ignore_rules_hide_only_what_git_does_not_track(project):
    for name in ("models/kept.py", "models/deep/模型.py", "models/stray.py", "a_gen.py", "b_gen.py", "models/sub/a.py"):
        project.write(name, CALL)
    project.write(".gitignore", "models/\n*_gen.py\n")
    git(project, "init")
    git(project, "add", "-f", "models/kept.py", "models/deep", "a_gen.py")
    git(project, "init", "models/sub")
    git(project, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},models/sub")
    git(project, "config", "core.fsmonitor", f"touch {project.root}/ran")
    found = [path for (path,) in project.sites("path")]
    assert found == ["a_gen.py", "models/deep/模型.py", "models/kept.py", "models/sub/a.py"]
    assert notices(project) == [] and not (project.root / "ran").exists()


def test_without_git_the_ignored_code_is_named(project):
    for name in ("a.py", "models/deep/a.py", "logs/a.txt"):
        project.write(name, CALL)
    project.write(".gitignore", "models/\nlogs/\n")
    [notice] = notices(project)
    assert notice.startswith("models is matched by an ignore rule")


@pytest.mark.parametrize(
    ("marker", "skipped", "what"),
    [
        ("env/pyvenv.cfg", "env", "a virtual environment"),
        ("env/conda-meta/history", "env", "a conda environment"),
        (".pixi/envs/default/conda-meta/history", ".pixi/envs/default", "a conda environment"),
        (None, "lib/python3.11/site-packages", "a folder of installed packages"),
        ("deps/engine-1.0.dist-info/RECORD", "deps/engine", "an installed package"),
    ],
)
def test_environment_is_skipped_with_a_notice_and_never_rewritten(project, marker, skipped, what):
    if marker:
        project.write(marker, "engine/a.py,sha256=x,1\n")
    theirs = project.write(f"{skipped}/bin/a.py", CALL)
    project.write("deps/own.py", CALL)
    assert project.sites("path") == [("deps/own.py",)]
    assert notices(project) == [f"{skipped} is {what}; skipped"]
    project.migrate("--write")
    assert theirs.read_text() == CALL != project.read("deps/own.py")


def test_link_is_followed_when_its_target_is_not_scanned_under_its_own_name(project, tmp_path):
    (tmp_path / "outside.py").write_text(CALL)
    for name in ("env/a.py", "old/a.py", "plain.txt", "seen.py"):
        project.write(name, CALL)
    project.write("env/pyvenv.cfg", "")
    targets = {"a.py": "env/a.py", "b.py": "old/a.py", "c.py": "plain.txt", "d": "../outside.py", "e": "seen.py"}
    for link, target in {**targets, "folder": "old", "twice.py": "old/a.py"}.items():
        os.symlink(target, project.root / link)
    report = project.report("--exclude", "old/")
    assert [site["path"] for site in report["sites"]] == ["a.py", "b.py", "c.py", "d", "seen.py"]
    assert "folder is a link to a folder; skipped" in report["notices"]


@pytest.mark.parametrize(
    ("backend", "use"),
    [
        ("import infinicore", "from .backend import infinicore\ninfinicore.paged_attention"),
        ("import infinicore as core", "from . import backend\nbackend.core.paged_attention"),
        ("import infinicore as core", "import pkg.backend as b\nb.core.paged_attention"),
        ("from infinicore import *", "def paged_attention(): pass\nfrom .backend import *; paged_attention"),
        ("import infinicore as core", "from pkg import *\ncore.paged_attention"),
        ("import infinicore as core", "from .backend import core\ngetattr(core, 'paged_attention')"),
        ("from infinicore import *", "from .backend import *\npaged_attention"),
        ("from infinicore import paged_attention as attend", "from pkg import attend\nattend"),
        ("from infinicore import paged_attention as attend", "from .again import renamed as go\ngo"),
        ("try:\n import infinicore as c\nexcept ImportError:\n c = None", "from .backend import c\nc.paged_attention"),
    ],
)
def test_operator_is_followed_through_the_projects_modules(project, backend, use):
    project.write("src/pkg/__init__.py", "from .backend import *\nfrom .model import *\n")
    project.write("src/pkg/backend.py", backend)
    project.write("src/pkg/again.py", "from .backend import attend as renamed")
    model = project.write("src/pkg/model.py", use + ARGUMENTS)
    assert project.sites("path", "line", "operator") == [("src/pkg/model.py", 2, "paged_attention")]
    assert notices(project) == []
    assert "through another module" in project.migrate("--write").stderr and model.read_text() == use + ARGUMENTS


def test_re_export_is_found_from_another_folder_and_outside_the_scanned_paths(project):
    project.write("src/pkg/__init__.py", "from infinicore.nn import functional as F\nfrom infini import ops\n")
    project.write("tests/test_a.py", "from pkg import F\nF.rope(*args)\n")
    inner = project.write("src/pkg/layers/a.py", "from .. import ops\nops.ReluInfinilm(x, y)\n")
    assert project.sites("operator", "use") == [("relu_infinilm", "class"), ("rope", "call")]
    assert len(scan([inner]).files[str(inner)].findings.sites) == 1


@pytest.mark.parametrize(
    "source",
    [
        f"from elsewhere import infinicore\ninfinicore.paged_attention{ARGUMENTS}",
        f"def f(core):\n    core.paged_attention{ARGUMENTS}",
        "def f(self):\n    self.backend.rope(x, positions, sin, cos)",
        "import sys\nrun = sys.modules['infini.ops'].relu_infinilm",
        "x = 1\ngetattr(__import__('infinicore'), name)(*args)",
        "from infinicore.lib import _infinicore\n_infinicore.rope_(out, x, positions, sin, cos)",
        "from infini import ops\ngetattr(ops, KERNELS[x.dtype])(x, y)",
        "from infini import ops\ngetattr(custom or ops, name)(x, y)",
        "from infini import ops\nfor each in (torch, ops): getattr(each, name)(x, y)",
        "import infini.ops\nlib: Any = infini.ops; getattr(lib, name)(x, y)",
        "import torch\ntorch.ops.infini.relu_infinilm(x, y)",
        "import pydoc\npydoc.locate('infini.ops.' + name)(x, y)",
        "x = 1\nload(f'infinicore:{name}')",
        "import infini\nreduce(getattr, path.split('.'), infini)(x, y)",
        "import importlib\ngetattr(importlib.import_module(os.getenv('LIB', 'infinicore')), name)(x)",
        "import infinicore\nlibs = {'a': infinicore}\npartial(libs['a'].random_sample, topk=1)",
        "x = 1\nexec(b'ops.relu_infinilm(x, y)')",
        "from elsewhere import relu_infinilm as relu\nrelu(x, y)",
        "from elsewhere import *\nmha_varlen(*args)",
        "def f(ops):\n    getattr(ops, 'relu_infinilm')(x, y)",
        "from infini import ops\ngetattr(ops, name)(x, y)",
        "import infinicore\nvars(infinicore)[name](x, y)",
        "import infinicore.nn.functional as F\nF.__dict__[name](x, y)",
        "def f(ops):\n    getattr(ops, f'{name}_infinilm')(x, y)",
        "import sys\ngetattr(sys.modules['infini.ops'], name)(x, y)",
        "import importlib\ngetattr(importlib.import_module('infini.ops'), name)(x, y)",
        "import importlib\nimportlib.import_module(f'infinicore.ops.{name}')",
        "from infini import ops\neval('ops.' + name)(x, y)",
        "from infinicore import *\nglobals()[name](x, y)",
        "class Kernels:\n    from infinicore import paged_attention as attend",
        "def f(F):\n    return F.rope",
        "x = 1\nname = stem + 'Infinilm'",
        "x = 1\nOPERATORS = ['paged_attention_prefill']",
        "x = 1\nexec('ops.relu_infinilm(x, y)')",
        "x = 1\nload('infinicore.nn.functional:rope')",
        "match backend:\n    case object(relu_infinilm=run): run(x, y)",
        "match backend:\n    case [object(paged_attention=run)]: run(*args)",
        "match __import__('infinicore.nn.functional').nn.functional:\n    case object(rope=run): run(*args)",
        "lib = load()\nlib._ZN6infini3ops8OperatorINS0_12ReluInfinilmEE4CallEv(x, y)",
        "lib = load()\nlib['_ZN10infinicore2op5rope_ENS_6TensorE'](x, y)",
        "lib = load()\ngetattr(lib, '_ZN10infinicore2op14PagedAttention7executeEv')(x, y)",
        "import ctypes\nctypes.CDLL(path).engine_relu_infinilm_f32(x, y)",
        "from ctypes import CDLL\nCDLL(path)['callReluInfinilm'](x, y)",
        "\n'''ops.relu_infinilm(x, y)'''\nexec(__doc__)",
        "def f():\n    '''ops.relu_infinilm(x, y)'''\ncode = inspect.getdoc(f)\nexec(code)",
        "import steps\nexec(steps.__doc__)",
        "def f():\n    '''>>> ops.relu_infinilm(x, y)'''",
    ],
)
def test_what_cannot_be_traced_gets_a_notice_with_its_line(project, source):
    project.write("a.py", source)
    report = project.report()
    assert report["sites"] == [] and [each.partition(" ")[0] for each in report["notices"]] == ["a.py:2:"]


@pytest.mark.parametrize(
    "source",
    [
        f"from own import paged_attention\npaged_attention{ARGUMENTS}",
        f"from own import *\npaged_attention{ARGUMENTS}",
        "import own\nown.relu_infinilm(x, y)",
        "import numpy as np\nnp.random.random_sample(*shape); rng.random_sample(3); self.rope(q, k); layer.rope",
        "class A:\n    def paged_attention(self): self.paged_attention()",
        "'''About relu_infinilm.'''\nkind = 'rope'  # paged_attention",
        "import infinicore, _infinilm\ngetattr(torch, name); load('_infinilm'); hasattr(infinicore, 'paged_attention')",
        "import infinicore\neval(f'torch.ops.{name}')",
        "from infini import ops\nEngine(ops)",
        "import infinicore, torch\ngetattr(torch.ops, name); torch.ops.xla.paged_attention(q)",
        "def __repr__(self):\n    print('infinicore.' + self.name)\n    return f'infinicore.{self.name}'",
        "from infini import ops\nif ops is not None and hasattr(ops, 'relu'): getattr(torch, name)",
        "from elsewhere import *\ndef paged_attention(): pass\npaged_attention()",
        "__all__ = ['relu_infinilm']",
        "import infinicore\ngetattr(infinicore, config.torch_dtype)",
        "backend.relu_infinilm(x, y)  # infinishim: ignore",
        "'''About relu_infinilm.'''\nArgumentParser(description=__doc__); model.eval()",
        "'''x = 1'''\nexec(__doc__)",
        "match config:\n    case Config(rope=True): pass",
        "import ctypes\nlib.infiniopPagedAttention(q); lib._ZN5other2op4ropeEv(q)",
        "self.test_relu_infinilm_matches()",
        "print 'the rope is old'",
    ],
)
def test_namesakes_and_prose_get_no_notice(project, source):
    project.write("own.py", "import torch\ndef paged_attention(*args): pass\ndef relu_infinilm(*args): pass\n")
    project.write("a.py", source)
    report = project.report()
    assert report["sites"] == report["notices"] == report["unreadable"] == []


def full_width(name):
    return name[0] + "".join(chr(ord(char) + 0xFEE0) for char in name[1:])


def test_name_in_full_width_letters_is_the_same_name(project):
    project.write("a.py", f"from infini import ops\nops.{full_width('relu_infinilm')}(x, y)\n")
    project.write("b.py", f"from {full_width('infinicore')} import {full_width('paged_attention')} as attend\n")
    project.write("c.py", f"import b\nb.{full_width('attend')}{ARGUMENTS}\n")
    assert project.sites("path", "operator") == [("a.py", "relu_infinilm"), ("c.py", "paged_attention")]


def test_migrate_reads_full_width_names_as_python_does(project):
    name = full_width("relu_infinilm")
    project.write("a.py", f"from infini import ops\nops.{name}(x, y)\n")
    project.write("b.py", "from infini.ops import relu_infinilm\nrelu_infinilm(x, y)\n")
    project.write("c.py", f"from b import {name}\n")
    project.migrate("--write")
    assert project.read("a.py") == "from infini import ops\nops.relu(x, y)\n"
    assert project.read("b.py") == "from infini.ops import relu, relu_infinilm\nrelu(x, y)\n"


def test_mangled_entry_point_in_a_cpp_string_gets_a_notice(project):
    project.write("a.cc", 'auto f = dlsym(lib, "_ZN10infinicore2op15paged_attentionENS_6TensorE");\n')
    assert [each.partition(" ")[0] for each in notices(project)] == ["a.cc:1:"]


def test_module_that_is_handed_to_code_that_computes_names_gets_a_notice(project):
    project.write("a.py", "from infini import ops\nEngine(ops)\n")
    project.write("engine.py", "def run(self, name):\n    getattr(self.backend, name)(x, y)\n")
    assert notices(project) == ["a.py:2: ops is handed on as a value; not counted"]


@pytest.mark.parametrize(
    "user",
    [
        "from base import Base\nclass A(Base): f = lambda self, name: getattr(self.lib, name)",
        "from base import Base\ngetattr(Base.lib, name)",
    ],
)
def test_computed_member_of_a_module_that_another_files_class_holds_gets_a_notice(project, user):
    project.write("base.py", "import infinicore\nclass Base:\n    lib = infinicore\n")
    project.write("a.py", user)
    assert [each.partition(" ")[0] for each in notices(project)] == ["a.py:2:"]


def test_notebook_gets_the_names_of_a_script_that_it_runs(project):
    project.write("setup_cell.py", "from infini.ops import relu_infinilm as act\n")
    project.write("a.ipynb", '{"cells": [{"cell_type": "code", "source": "%run -i setup_cell.py\\nact(x, y)"}]}')
    assert project.sites("path", "cell_line") == [("a.ipynb", 2)]


def test_cell_of_an_unknown_type_is_scanned_as_code(project):
    project.write("a.ipynb", json.dumps({"cells": [{"cell_type": "python", "source": CALL}]}))
    assert project.sites("cell") == [(1,)]


def test_it_is_not_done_if_an_environment_was_made_in_a_folder_of_code(project):
    project.write("a.py", "")
    project.write("service/pyvenv.cfg", "")
    assert project.report()["done"]
    project.write("service/serve.py", CALL)
    assert not project.report()["done"] and "other code" in notices(project)[0]


def test_an_entry_points_own_definition_gets_no_notice(project):
    for folder in ("infinicore/ops", "mine"):
        project.write(f"{folder}/kv_caching.py", "from infinicore.lib import _infinicore\n_infinicore.kv_caching_(k)\n")
    assert notices(project) == ["mine/kv_caching.py:2: kv_caching is not traced to infinicore; not counted"]


def test_call_in_an_f_string_is_found_through_a_re_export(project):
    project.write("backend.py", "from infinicore.nn import functional as F\n")
    project.write("a.py", "from backend import F\nprint(f'{step}: {F.rope(x, at, sin, cos)}')\n")
    assert project.sites("operator") == [("rope",)]


def test_computed_member_of_a_re_exported_module_gets_a_notice(project):
    project.write("backend.py", "import infinicore as core\n")
    project.write("a.py", "from backend import core\n" + "getattr(core, name)(x)\n" * 7)
    *shown, more = notices(project)
    assert shown[0] == "a.py:2: a member of core is chosen at run time; not counted" and len(shown) == 5
    assert more == "a.py has 2 more such, from line 7; not counted"


@pytest.mark.parametrize("rest", ["", "import os\nrope = 1\n", CALL], ids=["alone", "namesake", "call"])
def test_table_of_data_costs_little_more_memory_than_its_text(project, rest):
    text = "TABLE = [\n" + "    (1, 2.5e3, 'rope', None, {'é': -7}),\n" * 6000 + "]\n" + rest
    path = str(project.write("table.py", text))
    tracemalloc.start()
    try:
        result = scan([project.root])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12 * len(text) and not result.unreadable
    assert [site.line for file in result.files.values() for site in file.findings.sites] == [6004] * (rest == CALL)
    assert result.paths == [path]


@pytest.mark.parametrize(
    "text",
    [
        "model.eval()\nWEIGHTS = '" + "a1" * 50_000 + "'\n",
        "# paged_attention's inputs\n" + "x = array([1, 2])\n" * 8000,
    ],
    ids=["one long word", "a name in a comment"],
)
def test_large_file_of_data_is_passed_over_quickly(project, monkeypatch, text):
    monkeypatch.delattr("infinishim.audit.scan.python.parse")
    project.write("data.py", text)
    began = time.process_time()
    assert scan([project.root]).files == {}
    assert time.process_time() - began < 5  # a pattern that is quadratic in a word's length takes minutes


def test_aliases_of_one_another_all_lead_to_the_operator(project):
    body = "self.f = self.g; self.f = None; self.g = self.f; self.g = ops.relu_infinilm"
    project.write("a.py", f"from infini import ops\nclass A:\n  def m(self):\n    {body}\n    self.f(x, y)\n")
    assert project.sites("line", "use") == [(5, "call")]


@pytest.mark.parametrize(
    ("head", "piece"),
    [
        ("", "if c:\n    f = ops.relu_infinilm\nf(x, y)\n"),
        ("", "if c:\n    from infini.ops import relu_infinilm as f\nf(x, y)\n"),
        ("f = None\n", "if c:\n    f = f or ops.relu_infinilm\nf(x, y)\n"),
        ("", "if c:\n    f = ops.ReluInfinilm(x, y)\nf(x, y)\n"),
        ("", "def g():\n    global f\n    f = ops.relu_infinilm\n    f(x, y)\n"),
        ("class A:\n", "    def g(self):\n        self.f = ops.relu_infinilm\n        self.f(x, y)\n"),
    ],
    ids=["alias", "import", "default", "instance", "global", "attribute"],
)
def test_work_is_linear_in_the_live_bindings_of_a_name(project, head, piece):
    def steps(bindings):
        project.write("a.py", f"from infini import ops\n{head}{piece * bindings}")
        with cProfile.Profile() as profile:
            [file] = scan([project.root]).files.values()
        assert len(file.findings.sites) == bindings and "reference" not in {site.use for site in file.findings.sites}
        return pstats.Stats(profile).total_calls

    steps(1)
    assert steps(200) < 6 * steps(40)
