"""Small programs that a careless rewrite would change. Each has one legacy call, and logs what it can see."""

_TOP = """\
import contextlib, numpy as np, torch
from unittest import mock
import infini.ops
from infinishim.compat import infinicore
from log import log
from support.paged import Batch
"""
_TENSORS = """\
b = Batch([1, 1], [9, 5], heads=2, kv_heads=1, head_dim=8, page_size=256, unused=0.5)
q, kc, vc, table, lens, out = b.q, b.k_cache, b.v_cache, b.table, b.lens, b.out.zero_()
x, y = torch.randn(2, 3, 2, 4)
pos, sin, cos = torch.tensor([2, 0, 1]), *torch.randn(2, 3, 2)
"""
DECODE = "ops.paged_attention_infinilm(q, kc, vc, table, lens, None, 0.3, out)"
CORE_DECODE = "infinicore.paged_attention(q, kc, vc, table, lens"
RELU = "ops.relu_infinilm(x, y)"
BROADCAST = "ops.rearrange_infinilm(x[0], y)"
WRITE = "ops.paged_caching_infinilm(q[:, :1], q[:, 1:], torch.arange(2), kc, vc)"
OLD_BUILD = "with mock.patch.dict(vars(infini.ops)):\n del vars(infini.ops)['relu']  # infinishim: ignore\n layers.f()"


def files(layers, main="", imports="from infini import ops"):
    main = f"{_TOP}import layers\n{main}\nlog.see('tensors', [layers.out, layers.x, layers.y])\n"
    return {"layers.py": f"{_TOP}{imports}\n{_TENSORS}{layers}\n", "main.py": main}


def raising(call):
    return f"try:\n {call}\nexcept Exception as error:\n log.see('raised', error)"


MOVED = {
    "q from a Linear outside no_grad": files(f"q = torch.nn.Linear(8, 8, dtype=q.dtype)(q)\n{DECODE}"),
    "out is a parameter": files(f"out = torch.nn.Parameter(out)\n{DECODE}"),
    "rotation of a parameter in place": files(
        "x = torch.nn.Parameter(x)\nops.rotary_embedding_infinilm(x, pos, sin, cos, True, x)"
    ),
    "rotation into a tensor of inference mode": files(
        "with torch.inference_mode():\n y = y.clone()\nops.rotary_embedding_infinilm(x, pos, sin, cos, True, y)"
    ),
    "NumPy seed": files(
        "y = torch.zeros(3, dtype=torch.int32)\n"
        "ops.top_k_top_p_sample_infinilm(x.flatten(1), torch.tensor(8), torch.tensor(1.0), np.int64(7), 0, y)"
    ),
    "NumPy flag": files("ops.rotary_embedding_infinilm(x, pos, sin, cos, np.False_, y)"),
    "another default device": files(
        f"lens = lens[:1]; q, out, table = q[:1], out[:1], table[:1]\nwith torch.device('meta'):\n {DECODE}"
    ),
    "a result that is never assigned": files(
        f"table += 99\ndef f():\n y = 'old'\n try:\n  y = {CORE_DECODE})\n finally:\n  log.see('y', y)",
        raising("layers.f()"),
    ),
    "a length beyond the table": files(f"table[:] = table[0, 0]\nlens[0] = 9999\n{DECODE}"),
    "a negative length": files(f"lens[0] = -4\n{DECODE}"),
    "a loader of the module": files(
        f"def load():\n global ops\n from infini import ops\ndef f():\n {RELU}", "layers.load(); layers.f()", ""
    ),
    "out that a caller leaves None": files(
        f"def f(into):\n return {CORE_DECODE}, out=into)",
        "log.see('new', layers.f(None)); log.see('same', layers.f(layers.out) is layers.out)",
    ),
    "rope's out that a caller leaves None": files(
        "def f(into):\n return infinicore.nn.functional.rope(x, pos, sin, cos, out=into)",
        "log.see('new', layers.f(None)); log.see('same', layers.f(layers.y) is layers.y)",
    ),
    "out that may be None, in a class body": files(f"class Layer:\n {CORE_DECODE}, out=out)"),
    "a module that is partly migrated": files(
        f"def g():\n if np.pi > 3:\n  ops.relu(x, x)\ndef f():\n if np.pi > 3:\n  {RELU}\ng(); f()"
    ),
    "a branch that a comment says is no fallback": files(
        f"if np.pi < 3:\n ops.relu(x, x)  # infinishim: ignore\nelse:\n {RELU}"
    ),
    "a doctest that uses the old import": files(
        "def f():\n '''\n >>> callable(relu_infinilm)\n True\n '''\n relu_infinilm(x, y)",
        "import doctest\nlayers.f(); log.see('doctest', doctest.testmod(layers, verbose=False).failed)",
        "from infini.ops import relu_infinilm",
    ),
    "a global with the name of a new local": files(
        f"result = 'mine'\ndef f():\n y = {CORE_DECODE})\n return (lambda: result)()", "log.see('f', layers.f())"
    ),
    "a closure over the name of a new local": files(
        f"def f(result='mine'):\n def g():\n  return {CORE_DECODE})\n return g(), result", "log.see('f', layers.f())"
    ),
    "a star that would carry a new local along": files(
        f"y = {CORE_DECODE})", "result = 'mine'\nfrom layers import *\nlog.see('mine', result)"
    ),
    "a caller that catches what no operator raises": files(
        f"def f():\n {DECODE}", "with contextlib.suppress(KeyboardInterrupt):\n layers.f()"
    ),
    "a result that the program lets go of": files(
        f"import weakref\ndef f():\n r = {CORE_DECODE})  # why\n r = weakref.ref(r)\n log.see('held', r())\nf()"
    ),
    "an argument that the program never kept": files(
        "import weakref\nmade = weakref.WeakValueDictionary()\n"
        f"{DECODE.replace('kc', 'made.setdefault(0, kc.clone())')}\nlog.see('held', len(made))"
    ),
    "a property that changes an earlier argument": files(
        "class Step:\n @property\n def out(self):\n  lens.sub_(1)\n  return out\nstep = Step()\n"
        + DECODE.replace("out", "step.out")
    ),
    "a global that another module rebinds meanwhile": files(
        f"def f(g):\n {DECODE.replace('out', 'g()')}",
        "def g():\n layers.q = -layers.q\n return layers.out\nlayers.f(g)",
    ),
    "a global that another module adds under the new name": files(
        "def f():\n relu_infinilm(x, y)", "layers.relu = 3\nlayers.f()", "from infini.ops import relu_infinilm"
    ),
    "a context manager that only cleans up": files(
        f"@contextlib.contextmanager\ndef timed():\n try: yield\n finally: log.see('done')\nwith timed():\n {DECODE}"
    ),
    "a lookup by a computed name elsewhere": files(
        RELU, "for name in ['sigmoid']:\n getattr(infini.ops, name + '_infinilm')(layers.x, layers.x)"
    ),
    "a policy that also names the plain provider": files(
        f"from infinishim.routing import policy\nwith policy(providers=['fa2', 'sdpa']):\n {DECODE}"
    ),
}

DECLINED = {
    "a loader with global": (
        "alias",
        files(
            "def load():\n global relu_infinilm\n from infini.ops import relu_infinilm\nload()\nrelu_infinilm(x, y)",
            imports="",
        ),
    ),
    "a loader with nonlocal": (
        "alias",
        files(
            "def f():\n relu_infinilm = None\n def load():\n  nonlocal relu_infinilm\n"
            "  from infini.ops import relu_infinilm\n load()\n relu_infinilm(x, y)\nf()",
            imports="",
        ),
    ),
    "a patch around the call": ("probed", files(f"with mock.patch('infini.ops.relu_infinilm'):\n {RELU}")),
    "a patch by a decorator in another module": (
        "probed",
        files(f"def f():\n {RELU}", "mock.patch('layers.ops.relu_infinilm', log.fake('patched'))(layers.f)()"),
    ),
    "a patch of the new name": (
        "probed",
        files(f"def f():\n {RELU}", "with mock.patch.object(infini.ops, 'relu'):\n layers.f()"),
    ),
    "a fallback in a handler": (
        "probed",
        files(f"def f():\n try:\n  ops.relu(x, y)\n except AttributeError:\n  {RELU}", OLD_BUILD),
    ),
    "a fallback after an early return": (
        "probed",
        files(f"IS_NEW = False\ndef f():\n if IS_NEW:\n  return ops.relu(x, y)\n {RELU}", OLD_BUILD),
    ),
    "a fallback before an early return": (
        "probed",
        files(f"IS_OLD = True\ndef f():\n if IS_OLD:\n  return {RELU}\n ops.relu(x, y)", OLD_BUILD),
    ),
    "a fallback under the opposite test": (
        "probed",
        files(f"IS_OLD = True\ndef f():\n if not IS_OLD:\n  ops.relu(x, y)\n if IS_OLD:\n  {RELU}", OLD_BUILD),
    ),
    "a fallback that is defined in another branch": (
        "probed",
        files(f"if np.pi < 3:\n def f(): ops.relu(x, y)\nelse:\n def f(): {RELU}", OLD_BUILD),
    ),
    "a fallback that a caller chooses": (
        "probed",
        files(
            f"def new(): ops.relu(x, y)\ndef old(): {RELU}\ndef f():\n try: new()\n except Exception: old()", OLD_BUILD
        ),
    ),
    "a fallback that a flag chooses": (
        "probed",
        files(f"def new(): ops.relu(x, y)\ndef old(): {RELU}\nf = new if np.pi < 3 else old", OLD_BUILD),
    ),
    "an error that is caught": ("handled", files(f"table += 99\n{raising(f'y = {CORE_DECODE})')}")),
    "a handler that does not always raise again": (
        "handled",
        files(f"def f():\n try:\n  {DECODE}\n except Exception:\n  if np.pi: return\n  raise\nf()"),
    ),
    "an error that a caller catches": (
        "handled",
        files(f"table += 99\ndef f():\n {DECODE}", "with contextlib.suppress(ValueError, IndexError):\n layers.f()"),
    ),
    "an error that the replacement forgives": (
        "handled",
        files("def f():\n ops.rearrange_infinilm(x[0], y)", raising("layers.f()")),
    ),
    "a warning that is listened for": (
        "handled",
        files(f"import warnings\nwith warnings.catch_warnings(record=True) as heard:\n {RELU}"),
    ),
    "a policy whose providers refuse the call": (
        "policy",
        files(f"from infinishim.routing import policy\nwith policy(providers=['fa2']):\n {DECODE}"),
    ),
    "tensors of the project's own class": (
        "tensor-type",
        files(f"class Buffer:\n def data_ptr(self): ...\n{DECODE}"),
    ),
    "torch is deleted": ("name-taken", files(f"def f():\n {WRITE}\nf(); del torch")),
    "torch is patched": ("name-taken", files(f"def f():\n {WRITE}\nf()", "mock.patch('layers.torch')")),
}

_PATCHES = {
    "a constant and a name": "HOME = 'infini.ops.'\nwith mock.patch(HOME + 'relu_infinilm'):\n layers.f()",
    "a constant and the new name": "HOME = 'infini.ops'\nwith mock.patch(f'{HOME}.relu'):\n layers.f()",
    "a joined name": "with mock.patch('.'.join(['infini.ops', 'relu' + '_infinilm'])):\n layers.f()",
    "a computed target": "def fake(at, op): return mock.patch(f'{at}.{op}_infinilm')\nfake('infini.ops', 'relu')",
    "the function's globals": "with mock.patch.dict(layers.f.__globals__, ops=mock.Mock()):\n layers.f()",
    "a helper of the project": "def swap(*args): setattr(*args)\nswap(layers, 'ops', mock.Mock())\nlayers.f()",
}
_CATCH = "except Exception: log.see('caught')"
_HANDLERS = {
    "a decorator": files(
        f"def safe(f):\n def run():\n  try: f()\n  {_CATCH}\n return run\n@safe\ndef f():\n {BROADCAST}\nf()"
    ),
    "a generator's context": files(
        f"@contextlib.contextmanager\ndef safe():\n try: yield\n {_CATCH}\nwith safe():\n {BROADCAST}"
    ),
    "a class's context": files(
        f"class Safe(contextlib.nullcontext):\n def __exit__(self, *error): return True\nwith Safe():\n {BROADCAST}"
    ),
    "a context that is kept": files(f"safe = contextlib.suppress(ValueError)\nwith safe:\n {BROADCAST}"),
    "a context that is returned": files(
        f"def safe(): return contextlib.suppress(ValueError)\nwith safe():\n {BROADCAST}"
    ),
    "raises with a keyword": files(f"import pytest\nwith pytest.raises(expected_exception=ValueError):\n {BROADCAST}"),
    "a return in finally": files(f"def f():\n try:\n  {BROADCAST}\n finally:\n  return\nf()"),
    "the caller of a layer": files(
        f"class Layer(torch.nn.Module):\n def forward(self):\n  {BROADCAST}",
        f"model = layers.Layer().eval()\n{raising('model()')}",
    ),
    "the maker of an object": files(f"class Layer:\n def __init__(self):\n  {BROADCAST}", raising("layers.Layer()")),
    "a caller by another name": files(f"def f():\n {BROADCAST}", f"from layers import f as g\n{raising('g()')}"),
    "assertRaises": files(
        f"def f():\n {BROADCAST}", "import unittest\nunittest.TestCase().assertRaises(Exception, layers.f)"
    ),
    "an importer": files(BROADCAST) | {"main.py": f"from log import log\n{raising('import layers')}"},
}
DECLINED |= {f"a patch through {how}": ("probed", files(f"def f():\n {RELU}", main)) for how, main in _PATCHES.items()}
DECLINED |= {f"an error that {who} catches": ("handled", each) for who, each in _HANDLERS.items()}
