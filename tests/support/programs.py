"""Seeded programs that call legacy operators in many ways, and a record of all that one can be seen to do."""

import random
import re
import textwrap
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

from .paged import Batch


class Operator(NamedTuple):
    name: str
    successor: str
    arguments: str
    """Each as name=value, or as the one word that is both."""
    tensors: str
    """The function below that makes them."""
    module: str = "ops"


def _ops(stem, successor, arguments, tensors):
    return Operator(f"{stem}_infinilm", successor, arguments, tensors)


_PAGED = "q k_cache=kc v_cache=vc block_tables=table"
_KVCACHE, _VARLEN, _WRITE = "flash_attn_with_kvcache", "flash_attn_varlen_func", "reshape_and_cache_flash"
_SCORES = "alibi_slopes=slopes scale"
_CONV = "input=x weight=w bias=none padding=pad stride=step dilation=gap groups=one"
_TABLES = "pos_ids=pos sin_table=sin cos_table=cos"
OPERATORS = [
    _ops("relu", "relu", "input=x out", "plain"),
    _ops("sigmoid", "sigmoid", "input=x out", "plain"),
    _ops("softmax", "softmax", "input=x dim=one dtype=none out", "plain"),
    _ops("gelu", "gelu", "input=x approximate=mode out", "plain"),
    _ops("gelutanh", "gelu", "input=x out", "plain"),
    _ops("zeros", "fill", "input=x out", "plain"),
    _ops("rearrange", "copy", "input=x out", "plain"),
    _ops("conv", "convolution", f"{_CONV} out", "conv"),
    _ops("paged_attention", _KVCACHE, f"{_PAGED} seq_lens=lens {_SCORES} out", "decode"),
    _ops("paged_attention_prefill", _VARLEN, f"{_PAGED} seq_lens=lens cum_seq_lens_q=cu {_SCORES} out", "prefill"),
    _ops("paged_caching", _WRITE, "k v slot_mapping=slots k_cache=kc v_cache=vc", "write"),
    _ops("kv_caching", _WRITE, "k v past_kv_lengths=past k_cache=kc v_cache=vc", "dense"),
    _ops("rotary_embedding", "rotary_embedding", f"input=x {_TABLES} is_neox=flag out", "rope"),
    _ops("rotary_embedding", "rotary_embedding", f"input=x {_TABLES} is_neox=flag out=x", "rope"),
    _ops("top_k_top_p_sample", "top_k_top_p_sampling_from_logits", "logits=x k p seed offset=one out", "sample"),
    _ops("topksoftmax", "topk_softmax", "input=x topk=one norm=flag values indices", "gate"),
    Operator("paged_attention", _KVCACHE, f"{_PAGED} cache_lens=lens {_SCORES}", "decode", "core"),
    Operator("paged_attention_prefill", _VARLEN, f"{_PAGED} history_lens=lens cu_seqlens_q=cu", "prefill", "core"),
    Operator("paged_attention", _KVCACHE, f"{_PAGED} cache_lens=lens out=into", "decode", "core"),
    Operator("paged_caching", _WRITE, "k_cache=kc v_cache=vc k v slot_mapping=slots", "write", "core"),
    Operator("kv_caching", _WRITE, "k_cache=kc v_cache=vc k v past_kv_lengths=past", "dense", "core"),
    Operator("rope", "rotary_embedding", f"x {_TABLES}", "rope", "core.nn.functional"),
    Operator("rope", "rotary_embedding", f"x {_TABLES} out=into", "rope", "core.nn.functional"),
]  # fmt: skip


# The tensors of each kind of call. `wrong` gives one an index that the operator refuses.


def plain(rng, wrong):
    mode = rng.choice(["", "none", np.str_("")])
    return {"x": torch.randn(2, 4), "out": torch.ones(2, 4, dtype=torch.int32 if wrong else None), "mode": mode}


def conv(rng, wrong):
    lists = {"pad": rng.choice([[1], (1,), np.array([1])]), "step": [2], "gap": (1,)}
    return {"x": torch.randn(1, 2, 5), "w": torch.randn(3, 2, 3), "out": torch.ones(1, 3, 3 + wrong), **lists}


def _paged(rng, wrong, q_lens):
    b = Batch(q_lens, [9, 5][: len(q_lens)], heads=2, kv_heads=1, head_dim=8, page_size=256, unused=0.5)
    b.table[:, 1] = b.table[0, 0]
    b.table[0, 0] += 99 * wrong
    scale = rng.choice([0.3, 0.0, 1, np.float32(0.5), torch.tensor(0.25)])
    tensors = {"q": b.q, "kc": b.k_cache, "vc": b.v_cache, "table": b.table, "lens": b.lens, "cu": b.cu_q}
    return {**tensors, "out": b.out.zero_(), "scale": scale, "slopes": rng.choice([None, torch.rand(2)])}


def decode(rng, wrong):
    tensors = _paged(rng, wrong, rng.choice([[1], [1, 1]]))
    tensors["lens"][-1] = rng.choice([5, 5, 0, -3, 700])
    return tensors


def prefill(rng, wrong):
    return _paged(rng, wrong, rng.choice([[3], [2, 4], [0, 2]]))


def write(rng, wrong):
    (k, v), (kc, vc) = torch.randn(2, 3, 2, 4), torch.randn(2, 2, 2, 4, 4)
    return {"k": k, "v": v, "kc": kc, "vc": vc, "slots": torch.tensor([7 + wrong, -1, 2])}


def dense(rng, wrong):
    tokens = rng.choice([1, 3])
    (k, v), (kc, vc) = (
        torch.randn(2, 2, 2, tokens, 8)[..., :: 2 if rng.random() < 0.3 else 1][..., :4],
        torch.randn(2, 2, 2, 6, 4),
    )
    past = torch.tensor([6 - tokens + wrong, 0], dtype=rng.choice([torch.int32, torch.int64]))
    return {"k": k, "v": v, "kc": kc, "vc": vc, "past": past}


def rope(rng, wrong):
    shape, positions = rng.choice([((3,), (3,)), ((3,), (1, 3)), ((2, 3), (2, 3)), ((2, 3), (3,)), ((2, 1), (1, 1))])
    x = torch.randn(*shape[:-1], shape[-1] + rng.choice([0, 1]), 2, 4)[..., : shape[-1], :, :]
    pos = torch.randint(5, positions).to(rng.choice([torch.int32, torch.int64])) + 5 * wrong
    sin, cos = torch.randn(2, 5, 2).to(rng.choice([torch.float32, torch.float16, torch.bfloat16]))
    return {"x": x, "out": torch.ones(x.shape), "pos": pos, "sin": sin, "cos": cos}


def sample(rng, wrong):
    seed = rng.choice([7, 2**64 - 5, np.int64(7), np.int32(3), np.uint64(2**63 + 1)])
    k, p = rng.choice([torch.tensor(9), torch.tensor([9]), torch.tensor([2, 9, 30])]), torch.rand(3) + 0.3
    out = torch.ones(3, dtype=torch.float32 if wrong else torch.int32)
    return {"x": torch.randn(3, 40), "k": k, "p": p, "seed": seed, "out": out}


def gate(rng, wrong):
    values = torch.ones(3 + wrong, 1)
    return {"x": torch.randn(3, 5), "values": values, "indices": torch.ones(3, 1, dtype=torch.int32)}


class Log:
    """What the programs import. `events` is all that one did."""

    def __init__(self):
        self.events, self.made = [], []

    def make(self, kind, seed, born, wrong):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        with torch.inference_mode(born == "inference"):
            values = {"one": rng.choice([1, np.int64(1)]), "flag": rng.choice([True, 0, np.True_]), "none": None}
            values |= globals()[kind](rng, int(wrong))
            for name, value in values.items():
                if born in ("leaf", "graph") and isinstance(value, torch.Tensor) and value.is_floating_point():
                    leaf = value.detach().requires_grad_()
                    values[name] = leaf if born == "leaf" else leaf * 1
        values["into"] = None if wrong or seed % 2 else values.get("out")
        self.made.append(values)
        return SimpleNamespace(**values)

    def see(self, label, value=None):
        self.events.append((label, described(value)))
        return value

    def fake(self, label):
        return lambda *args, **kwargs: self.see(label)


def described(value):
    if isinstance(value, torch.Tensor):
        values = value.detach().double().nan_to_num(12345.0).tolist()
        return values, value.dtype, value.requires_grad, type(value.grad_fn).__name__, value.is_inference()
    if isinstance(value, tuple | list):
        return [*map(described, value)]
    if isinstance(value, dict):
        return {key: described(each) for key, each in value.items()}
    return type(value).__name__ if isinstance(value, BaseException) or callable(value) else repr(value)


# Each table's first entries are the plain ones. OLD and NEW are the operator's names, and $ numbers the site.

IMPORTS = [  # the top of the module, the top of the scope, and the callee
    ("from infini import ops", "", "ops.OLD"),
    ("import infini.ops", "", "infini.ops.OLD"),
    ("from infini.ops import OLD", "", "OLD"),
    ("import infini.ops as o$", "", "o$.OLD"),
    ("from infinishim.compat.infini import ops as shim", "", "shim.OLD"),
    ("from infini.ops import OLD as f$, NEW", "", "f$"),
    ("from infini.ops import *", "", "OLD"),
    ("", "from infini import ops", "ops.OLD"),
    ("", "from infini.ops import OLD", "OLD"),
    ("from infini.ops import NEW", "log.see('new', NEW)\nfrom infini.ops import OLD", "OLD"),
    ("from infini.ops import OLD\nNEW = 'mine'", "log.see('mine', NEW)", "OLD"),
    ("import importlib\no$ = importlib.import_module('infini.ops')", "", "getattr(o$, 'OLD')"),
    ("try:\n from infini import ops\nexcept ImportError:\n ops = None", "", "ops.OLD"),
    ("try:\n from infini.ops import OLD\nexcept ImportError:\n OLD = None", "", "OLD"),
    ("def load$():\n global OLD\n from infini.ops import OLD\nload$()", "", "OLD"),
    ("def load$():\n global o$\n import infini.ops as o$\nload$()", "", "o$.OLD"),
    ("", "f$ = None\ndef load$():\n NONLOCAL f$\n from infini.ops import OLD as f$\nload$()", "f$"),
    ("from infini import ops\no$ = ops", "", "o$.OLD"),
    ("from infini import ops\nf$ = ops.OLD", "", "f$"),
    ("from infini import ops as o$\ndef swap$():\n global o$\n o$ = Double()", "swap$()", "o$.OLD"),
    ("from infini import ops as o$", "[(o$ := Double()) for _ in 'a']", "o$.OLD"),
    ("from infini import ops as o$", "for o$ in [Double()]: pass", "o$.OLD"),
    ("from infini import ops as double\nfrom doubles import *", "", "double.OLD"),
    ("from infini.ops import OLD\nfrom math import *", "", "OLD"),
    ("from infini.ops import OLD as f$\nglobals()['f$'] = log.fake('globals')", "", "f$"),
    ("from infini.ops import OLD as f$\n__all__ = ['f$']", "", "f$"),
    ("from backend import ops as o$", "", "o$.OLD"),
]
CORE_IMPORTS = [
    ("from infinishim.compat import infinicore", "", "infinicore.OLD"),
    ("import infinishim.compat.infinicore as core", "", "core.OLD"),
    ("", "from infinishim.compat import infinicore", "infinicore.OLD"),
    ("from infinishim.compat import infinicore\nops = 'mine'", "", "infinicore.OLD"),
]
SCOPES = [
    "def run$():\n BODY",
    "BODY\ndef run$(): pass",
    "class C$:\n def go(self):\n  BODY\nrun$ = C$().go",
    "def run$():\n def inner():\n  BODY\n inner()",
    "def run$():\n for _ in range(2):\n  BODY",
    "def steps$():\n yield\n BODY\ndef run$(): list(steps$())",
    "async def co$():\n BODY\ndef run$():\n with contextlib.suppress(StopIteration): co$().send(None)",
    "class C$:\n BODY\ndef run$(): log.see('class', sorted(set(vars(C$)) - {'f$'}))",
    "def run$():\n BODY\n log.see('locals', sorted(locals()))",
    "def run$(torch=torch, len=len, int=int, result='mine', q='mine'):\n BODY\n log.see('kept', result)",
    "def go$():\n BODY\ndef run$():\n try:\n  go$()\n except ValueError as error:\n  log.see('caller', error)",
    "import infini.ops as n$\ndef new$(): log.see('new', n$.NEW)\ndef old$():\n BODY\n"
    "def run$():\n try:\n  new$()\n except AttributeError:\n  old$()",
    "from infinishim.routing import policy\ndef run$():\n with policy(providers=['fa2']):\n  BODY",
]
HOLDERS = [  # of the operators, by an object
    "class C$:\n def __init__(self):\n  self.ops = ops\n def go(self):\n  BODY\nrun$ = C$().go",
    "class C$:\n ops = ops\n def go(self):\n  BODY\nclass D$(C$):\n ops = Double()\nrun$ = D$().go",
    "class C$:\n ops = ops\n def go(self):\n  BODY\nc$ = C$()\nc$.ops = Double()\nrun$ = c$.go",
]
STATEMENTS = [
    "CALL",
    "y = CALL",
    "y = z = CALL  # why",
    "if t: y = CALL",
    "y = CALL; log.see('next')",
    "t.y: object = CALL",
    "y = log.see('value', CALL)",
    "y = (lambda t=t: CALL)()",
    "y = [CALL for _ in 'a']",
    "y = (\n CALL\n)",
    "y = len(f'{CALL = }')",
]
HANDLING = [
    "STEP",
    "try:\n STEP\nfinally:\n log.see('finally', y)",
    "try:\n STEP\nexcept Exception as error:\n log.see('caught', error)",
    "try:\n STEP\nexcept KeyboardInterrupt:\n pass",
    "try:\n STEP\nexcept Exception:\n log.see('cleaning', y)\n raise",
    "with contextlib.suppress(ValueError):\n STEP",
    "try:\n probe.NEW\n log.see('new')\nexcept AttributeError:\n STEP",
    "if hasattr(probe, 'NEW'):\n log.see('new')\nelse:\n STEP",
]
MODES = ["contextlib.nullcontext()", "torch.no_grad()", "torch.inference_mode()", "torch.autocast('cpu')"]
PATCHES = [  # by the module that runs the sites
    "contextlib.nullcontext()",
    "mock.patch('infini.ops.OLD', fake)",
    "mock.patch('infini.ops.NEW', fake)",
    "mock.patch('infini.ops.' + 'OLD'[:3] + 'OLD'[3:], fake)",
    "mock.patch.object(infini.ops, 'OLD', fake)",
    "mock.patch.object(infini.ops, 'NEW', fake)",
    "mock.patch.multiple(infini.ops, OLD=fake)",
    "mock.patch.dict(vars(infini.ops), NEW=fake)",
    "mock.patch('layers.ops', Double(), create=True)",
    "mock.patch('layers.f$', fake, create=True)",
    "mock.patch.object(layers, 'o$', Double(), create=True)",
    "mock.patch.dict(layers.__dict__, {'OLD': fake})",
    "mock.patch.object(infini, 'ops', Double())",
    "instrumented(infini.ops)",
    "hidden(infini.ops, 'NEW')",
    "mock.patch('os.sep', '/')",
]
CORE_PATCHES = [PATCHES[0], "mock.patch('infinishim.compat.infinicore.OLD', fake)", PATCHES[2], PATCHES[-1]]

DOUBLES = """
import contextlib
from unittest import mock
from log import log
class Double:
    def __getattr__(self, name):
        return log.fake(name)
double = Double()
@contextlib.contextmanager
def instrumented(module):
    with contextlib.ExitStack() as stack:
        for name in dir(module):
            if name.islower():
                stack.enter_context(mock.patch.object(module, name, log.fake(name)))
        yield
@contextlib.contextmanager
def hidden(module, name):
    kept = vars(module).pop(name)
    try:
        yield
    finally:
        vars(module)[name] = kept
"""
_TOP = "import contextlib\nimport torch\nfrom doubles import Double\nfrom log import log\n"
_MAIN = """
from unittest import mock
import infini.ops
from doubles import hidden, instrumented
fake, result, rotated = log.fake('patched'), 'mine', 'mine'
import layers
from layers import *
"""


def _nested(template, word, code):
    return re.sub(rf"(?m)^( *){word}$", lambda match: textwrap.indent(code, match[1]), template)


def program(seed):
    """The files of one, by name. `main.py` starts it."""
    rng = random.Random(seed)

    def pick(table, plain=1, odd=0.4):
        return rng.choice(table if rng.random() < odd else table[:plain])

    tops, scopes, runs = [], [], []
    for number in range(rng.choice([1, 1, 2, 3])):
        operator = rng.choice(OPERATORS)
        is_core = operator.module != "ops"
        top, prologue, callee = pick(CORE_IMPORTS if is_core else IMPORTS, 2 if is_core else 5, 0.6)
        callee = callee.replace(".OLD", operator.module.removeprefix("core") + ".OLD") if is_core else callee
        scope = pick(SCOPES, 3)
        if not is_core and rng.random() < 0.08:
            top, prologue, callee, scope = IMPORTS[0][0], "", "self.ops.OLD", rng.choice(HOLDERS)
        is_function = not scope.startswith(("BODY", "class C$:\n BODY"))
        prologue = prologue.replace("NONLOCAL", "nonlocal" if is_function else "global")
        setup, arguments = _arguments(rng, operator, may_unpack=is_function or scope.startswith("BODY"))
        born = pick(["plain", "leaf", "graph", "inference"], odd=0.7)
        statement = pick(STATEMENTS, 2).replace("CALL", f"{callee}({arguments})")
        handling = pick(HANDLING)
        top += "\nimport infini.ops as probe" * ("probe" in handling)
        step = f"with {pick(MODES, odd=0.7)}:\n STEP".replace("torch.", "modes.")
        step = _nested(handling, "STEP", _nested(step, "STEP", statement))
        made = f"t = log.make('{operator.tensors}', {rng.randrange(999)}, '{born}', wrong)"
        body = "\n".join(filter(None, [prologue, made, setup, "y = 'old'", step, "log.see('y', y)"]))
        patch = pick(CORE_PATCHES if is_core else PATCHES, odd=0.25)
        run = f"for layers.wrong in False, True:\n try:\n  with {patch}:\n   layers.run$()\n"
        run += " except Exception as error:\n  log.see('raised', error)"
        for parts, text in ((tops, top), (scopes, _nested(scope, "BODY", body)), (runs, run)):
            parts.append(
                text.replace("OLD", operator.name).replace("NEW", operator.successor).replace("$", str(number))
            )
    return {
        "layers.py": "\n".join([_TOP, "import torch as modes\nwrong = False", *tops, *scopes, ""]),
        "main.py": "\n".join([_TOP + _MAIN, *runs, "log.see('mine', [result, rotated])\n"]),
        "doubles.py": DOUBLES,
        "backend.py": "from infini import ops\n",
    }


def _arguments(rng, operator, may_unpack):
    """A statement that prepares them, and their text."""
    pairs = [(word.partition("=")[0], word.rpartition("=")[2]) for word in operator.arguments.split()]
    styles = rng.choice([["{}"], ["t.{}"], ["{}", "t.{}", "log.see('{0}', t.{0})"]]) if may_unpack else ["t.{}"]
    texts = [rng.choice(styles).format(value) for _, value in pairs]
    split = rng.choice([len(pairs), len(pairs), rng.randrange(len(pairs))])
    split = min(split, len(pairs) - operator.arguments.endswith("=into"))
    named = [f"{name}={text}" for (name, _), text in zip(pairs[split:], texts[split:], strict=True)]
    rng.shuffle(named)
    names = sorted({value for _, value in pairs}) if "{}" in styles else []
    setup = "; ".join(f"{name} = t.{name}" for name in names)
    return setup, rng.choice([", ", ", ", ",\n  "]).join([*texts[:split], *named])
