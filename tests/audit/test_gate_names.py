"""However Python code reaches an operator, there is a site or a notice."""

import pytest

from infinishim.audit.scan import scan

ARGUMENTS = "(q, k, v, table, lens)"


def notices(project):
    return project.report()["notices"]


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


def test_aliases_of_one_another_all_lead_to_the_operator(project):
    body = "self.f = self.g; self.f = None; self.g = self.f; self.g = ops.relu_infinilm"
    project.write("a.py", f"from infini import ops\nclass A:\n  def m(self):\n    {body}\n    self.f(x, y)\n")
    assert project.sites("line", "use") == [(5, "call")]
