"""Each legacy operator's signature and axis swap are stated in several places. tests/cpp holds the C++ ones."""

import inspect
import sys

import pytest
import torch

from infinishim import legacy
from infinishim.audit.codemod.fixer import FIXERS
from infinishim.audit.codemod.operators import RENAMED
from infinishim.compat import infinicore
from infinishim.compat.infini import ops
from infinishim.compat.upstream.kernels import CoreKernel
from infinishim.dispatch.arguments import REQUIRED
from infinishim.dispatch.dispatcher import Dispatcher
from infinishim.routing.catalogue import ENTRIES
from infinishim.routing.operators import route_named
from support import DEVICE
from support.operators import EXAMPLES
from support.paged import Batch
from support.project import HEADER, Project

# Upstream's, without the `stream` and `implementation_index` that end every function of `infini.ops`.
OPERATORS = {
    "paged_attention_infinilm": "q k_cache v_cache block_tables seq_lens alibi_slopes=None scale out",
    "paged_attention_prefill_infinilm": (
        "q k_cache v_cache block_tables seq_lens cum_seq_lens_q alibi_slopes=None scale out"
    ),
    "paged_caching_infinilm": "k v slot_mapping k_cache v_cache",
    "kv_caching_infinilm": "k v past_kv_lengths k_cache v_cache",
    "rotary_embedding_infinilm": "input pos_ids sin_table cos_table is_neox out",
    "random_sample_infinilm": "logits random_val topp topk temperature out",
    "top_k_top_p_sample_infinilm": "logits k=None p=None seed offset out",
    "topksoftmax_infinilm": "input topk norm values indices",
    "gelu_infinilm": "input approximate out",
    "gelutanh_infinilm": "input out",
    "relu_infinilm": "input out",
    "sigmoid_infinilm": "input out",
    "silu_and_mul_infinilm": "input out",
    "softmax_infinilm": "input dim dtype=None out",
    "scaled_softmax_infinilm": "input scale out",
    "causal_softmax_infinilm": "input out",
    "rearrange_infinilm": "input out",
    "zeros_infinilm": "input out",
    "conv_infinilm": "input weight bias=None padding stride dilation groups out",
}
TAIL = "alibi_slopes=None scale=1.0 * out=None"
ENTRY_POINTS = {
    "paged_attention": f"q k_cache v_cache block_tables cache_lens {TAIL}",
    "paged_attention_prefill": f"q k_cache v_cache block_tables history_lens cu_seqlens_q {TAIL}",
    "paged_caching": "k_cache v_cache k v slot_mapping",
    "kv_caching": "k_cache v_cache k v past_kv_lengths",
    "mha_varlen": f"q k v cum_seqlens_q cum_seqlens_k block_table max_seqlen_q max_seqlen_k {TAIL}",
    "mha_kvcache": f"q k_cache v_cache seqlens_k block_table {TAIL}",
    "rope": "x pos_ids sin_table cos_table algo=GPT_NEOX * out=None",
    "random_sample": "logits random_val topp topk temperature * out=None",
}
UPSTREAM = OPERATORS | ENTRY_POINTS

LEGACY = {entry.name: entry for entry in ENTRIES if entry.kind != "current"}
MOVABLE = [name for name, entry in LEGACY.items() if entry.replacement]
HEAD_MAJOR = [name for name in UPSTREAM if name.startswith("paged_")]
RopeAlgo = infinicore.nn.functional.RopeAlgo


def names_of(name):
    return [word.partition("=")[0] for word in UPSTREAM[name].split() if word != "*"]


def stand_in(name):
    return getattr(sys.modules[f"infinishim.compat.{LEGACY[name].module}"], name)


def contract_names(name):
    return [parameter.name for parameter in route_named(LEGACY[name].qualified).operator.parameters]


def spelled(function):
    """As in the tables above."""
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        required = each.default is each.empty or each.default is REQUIRED
        words.append(each.name if required else f"{each.name}={getattr(each.default, 'name', each.default)}")
    return " ".join(words)


def marked(name):
    """A value of its own for each parameter: as a caller gives them, and as the contract should get them."""
    given = {each: 100 + at for at, each in enumerate(names_of(name))}
    if name == "rope":
        del given["algo"]
        return {**given, "algo": RopeAlgo.GPT_J}, {**given, "is_neox": True}
    return given, given


def test_every_legacy_operator_of_the_catalogue_is_listed_here():
    assert set(LEGACY) == set(UPSTREAM)


@pytest.mark.parametrize("name", OPERATORS)
def test_contract_fallback_and_stand_in_have_upstreams_signature(name):
    parameters = route_named(LEGACY[name].qualified).operator.parameters
    assert " ".join(each.name + "=None" * each.optional for each in parameters) == OPERATORS[name]
    assert spelled(getattr(legacy, name)) == OPERATORS[name]
    assert spelled(stand_in(name)) == f"{OPERATORS[name]} * stream=None implementation_index=None"


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_entry_point_has_upstreams_signature(name):
    assert spelled(stand_in(name)) == ENTRY_POINTS[name]


@pytest.mark.parametrize("name", UPSTREAM)
def test_each_argument_reaches_the_contracts_parameter_of_its_name(name, monkeypatch):
    def run(self, args, *site_and_stream):
        seen.append(dict(zip((each.name for each in self.operator.parameters), args, strict=True)))

    seen, (given, expected) = [], marked(name)
    monkeypatch.setattr(Dispatcher, "run", run)
    functions = [stand_in(name), getattr(legacy, name)] if name in OPERATORS else [stand_in(name)]
    for function in functions:
        function(**given)
    assert seen == [expected] * len(functions)


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_fallback_on_upstreams_entry_point_hands_each_argument_back_under_its_name(name, monkeypatch):
    def upstream(*args, **kwargs):
        seen.append(inspect.signature(stand_in(name)).bind(*args, **kwargs).arguments)

    seen, (given, routed) = [], marked(name)
    monkeypatch.setitem(sys.modules, "infinicore", infinicore)
    monkeypatch.setitem(sys.modules, "infinicore.nn.functional", infinicore.nn.functional)
    CoreKernel(LEGACY[name], upstream)._call([routed[each] for each in contract_names(name)])
    assert seen == [given]


@pytest.mark.parametrize("name", MOVABLE)
def test_codemod_reads_a_call_by_upstreams_signature(name):
    entry = LEGACY[name]
    if entry.qualified in RENAMED:
        assert spelled(getattr(ops, entry.replacement)) == spelled(stand_in(name))
    else:
        parameters = inspect.signature(FIXERS[entry.qualified].function).parameters.values()
        words = [each.name if each.default is each.empty else f"{each.name}={each.default}" for each in parameters]
        assert [word for word in words if word != "seen"] == UPSTREAM[name].replace("* ", "").split()


def example(name):
    """The arguments of a call on head-major caches, by name."""
    if "caching" in name:
        return EXAMPLES["paged_caching_infinilm"](3).keywords
    is_prefill = "prefill" in name
    b = Batch([7, 3] if is_prefill else [1, 1], [300, 9], page_size=256, alibi=True, unused=0.0, device=DEVICE)
    args = b.q, b.k_cache, b.v_cache, b.table, b.lens, *[b.cu_q] * is_prefill, b.slopes, 0.2, b.out
    return dict(zip(names_of(name), args, strict=True))


def caches_in_contract(name, given, **fixtures):
    operation = route_named(LEGACY[name].qualified).operator.describe([given[each] for each in contract_names(name)])[1]
    specs = (operation.k_cache, operation.v_cache) if "caching" in name else (operation.k, operation.v)
    return [given[spec.name].as_strided(spec.shape, spec.strides) for spec in specs]


def caches_in_rewrite(name, given, tmp_path, monkeypatch, **fixtures):
    project, entry, seen = Project(tmp_path / "project"), LEGACY[name], []
    callee = f"ops.{name}" if name in OPERATORS else f"infinicore.{name}"
    arguments = ", ".join(f"{each}={each}" for each in given)
    project.write("a.py", f"{HEADER}from infinishim.compat import infinicore\n{callee}({arguments})\n")
    project.run("a.py", **given)
    assert "Rewrote 1 site" in project.migrate("--write").stderr
    signature = inspect.signature(getattr(ops, entry.replacement))
    monkeypatch.setattr(
        ops, entry.replacement, lambda *args, **kwargs: seen.extend(signature.bind(*args, **kwargs).args)
    )
    project.run("a.py", **given)
    return seen[6:8] if "caching" in name else seen[1:3]


@pytest.mark.parametrize("caches_in", [caches_in_contract, caches_in_rewrite])
@pytest.mark.parametrize("name", HEAD_MAJOR)
def test_head_major_caches_are_viewed_with_axes_1_and_2_swapped(name, caches_in, tmp_path, monkeypatch):
    given = example(name)
    views = caches_in(name, given, tmp_path=tmp_path, monkeypatch=monkeypatch)
    for view, cache in zip(views, (given["k_cache"], given["v_cache"]), strict=True):
        assert len(set(cache.shape)) == 4
        assert view.is_set_to(torch.einsum("nhpd->nphd", cache))
