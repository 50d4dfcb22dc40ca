"""Each rewrite is run before and after, in each way of writing a call, and must leave the same tensors."""

import ast
import re
from inspect import signature

import pytest
import torch

from infinishim.compat.infini import ops
from infinishim.routing.catalogue import ENTRIES
from support.project import HEADER

PRELUDE = f"""{HEADER}from infinishim.compat import infinicore
F = infinicore.nn.functional
torch.manual_seed(0)
order = []
def tick(number, value):
    order.append(number)
    return value
"""


def paged(q_lens, view=""):
    return f"""
b = Batch({q_lens}, [300, 9], page_size=256, alibi=True, strided=True, unused=0.0)
q, kc, vc, table, lens, cu_q, cu_k = b.q, b.k_cache, b.v_cache, b.table, b.lens, b.cu_q, b.cu_k
out, slopes = b.out, b.slopes
{view}"""


DECODE, PREFILL = paged([1, 1]), paged([7, 3])
TOKEN_MAJOR = "kc, vc = b.k_paged, b.v_paged"
WRITE = "k, v = torch.randn(2, 3, 2, 8); kc, vc = torch.randn(2, 4, 2, 3, 8); slots = torch.tensor([7, -1, 2])"
PLAIN = "x, out = torch.randn(2, 3, 8); half = torch.ones(3, 4); mode = ''"
ROPE = """
x, out = torch.randn(2, 2, 3, 4, 8); pos = torch.tensor([[4, 0, 2], [1, 1, 3]]); sin, cos = torch.randn(2, 5, 4)
neox = False
"""
SAMPLE = """
x = torch.randn(16, 50); k, p = torch.tensor([9]), torch.rand(16) + 0.3; out = torch.ones(16, dtype=torch.int32)
seed = 2**64 - 5
"""
GATE = "x, values, indices = torch.randn(4, 6), torch.ones(4, 2), torch.ones(4, 2, dtype=torch.int32)"
CONV = """
x, w, bias, out = torch.randn(1, 2, 7, 7), torch.randn(4, 1, 3, 3), torch.randn(4), torch.ones(1, 4, 5, 9)
padding, stride, dilation = [2, 2], [2, 1], [1, 1]
"""

CASES = [
    (DECODE, "ops.paged_attention_infinilm(q, kc, vc, table, lens, slopes, 0.2, out)"),
    (DECODE, "ops.paged_attention_infinilm(q, kc, vc, table, lens, scale=0.2, out=out, implementation_index=0)"),
    (PREFILL, "ops.paged_attention_prefill_infinilm(q, kc, vc, table, lens, cu_q, slopes, 0.2, out)"),
    (WRITE, "ops.paged_caching_infinilm(k, v, slots, kc, vc)"),
    (ROPE, "ops.rotary_embedding_infinilm(x, pos, sin, cos, True, x)"),
    (ROPE, "ops.rotary_embedding_infinilm(x, pos, sin, cos, neox, out)"),
    (SAMPLE, "ops.top_k_top_p_sample_infinilm(x, k, p, seed, 3, out)"),
    (SAMPLE, "ops.top_k_top_p_sample_infinilm(x, k, p, 7, 3, out)"),
    (GATE, "ops.topksoftmax_infinilm(x, 2, True, values, indices)"),
    (PLAIN, "ops.gelu_infinilm(x, '', out)"),
    (PLAIN, "ops.gelu_infinilm(x, mode, out)"),
    (PLAIN, "ops.gelutanh_infinilm(x, out, stream=0)"),
    (PLAIN, "ops.relu_infinilm(x, out)"),
    (PLAIN, "ops.sigmoid_infinilm(x, out)"),
    (PLAIN, "ops.silu_and_mul_infinilm(x, half)"),
    (PLAIN, "ops.softmax_infinilm(x, 0, None, out)"),
    (PLAIN, "ops.scaled_softmax_infinilm(x, 0.3, out)"),
    (PLAIN, "ops.causal_softmax_infinilm(x, out)"),
    (PLAIN, "ops.rearrange_infinilm(x, out)"),
    (PLAIN, "ops.zeros_infinilm(x, out)"),
    (CONV, "ops.conv_infinilm(x, w, bias, padding, stride, dilation, 2, out)"),
    (CONV, "ops.conv_infinilm(x, w, None, [2, 2], [2, 1], [1, 1], 2, out)"),
    (DECODE, "y = infinicore.paged_attention(q, kc, vc, table, lens)"),
    (DECODE, "q = infinicore.paged_attention(q, kc, vc, table, lens, slopes, 0.2)"),
    (PREFILL, "y = infinicore.paged_attention_prefill(q, kc, vc, table, lens, cu_q, slopes, 0.2, out=out)"),
    (WRITE, "y, z = infinicore.paged_caching(kc, vc, k, v, slots)"),
    (paged([2, 2], TOKEN_MAJOR + "; q = q.view(2, 2, 4, 64)"), "y = infinicore.mha_kvcache(q, kc, vc, lens, table)"),
    (paged([7, 3], TOKEN_MAJOR), "infinicore.mha_varlen(q, kc, vc, cu_q, cu_k, table, 7, 300, slopes, 0.2, out=out)"),
    (ROPE, "y = F.rope(x, pos, sin, cos)"),
    (ROPE, "F.rope(x, pos, sin, cos, F.RopeAlgo.GPT_J, out=x)"),
]


def name_of(statement):
    return re.search(r"(\w+)\(", statement)[1]


def restyled(statement, style):
    """With each argument counting its evaluations; for "reversed", also by keyword and last first."""
    if style == "plain":
        return statement
    tree = ast.parse(statement)
    call = tree.body[0].value
    if style == "reversed":
        scope = {}
        exec(PRELUDE, scope)
        names = signature(eval(ast.unparse(call.func), scope)).parameters
        call.keywords = [*map(ast.keyword, names, call.args), *call.keywords][::-1]
        call.args = []

    def ticked(number, node):
        if "RopeAlgo" in ast.unparse(node):
            return node
        return ast.parse(f"tick({number}, {ast.unparse(node)})", mode="eval").body

    call.args = [ticked(number, node) for number, node in enumerate(call.args)]
    for number, keyword in enumerate(call.keywords, len(call.args)):
        if keyword.arg != "implementation_index":
            keyword.value = ticked(number, keyword.value)
    return ast.unparse(tree)


@pytest.mark.parametrize("style", ["plain", "counted", "reversed"])
@pytest.mark.parametrize(("setup", "statement"), CASES, ids=[name_of(statement) for _, statement in CASES])
def test_rewrite_leaves_the_same_tensors_and_evaluates_each_argument_once_in_order(project, setup, statement, style):
    project.write("a.py", f"{PRELUDE}{setup}\n{restyled(statement, style)}\n")
    before = project.run("a.py")
    result = project.migrate("--write")
    assert "Rewrote 1 site in 1 file; 0 left alone" in result.stderr, result.stderr
    after = project.run("a.py")
    assert after["order"] == before["order"] == sorted(before["order"])
    for name, tensor in before.items():
        if isinstance(tensor, torch.Tensor):
            torch.testing.assert_close(after[name], tensor, rtol=0, atol=0, equal_nan=True, msg=name)
    assert project.report()["sites"] == []


@pytest.mark.parametrize(
    "source",
    [
        f"{PREFILL}def grow():\n lens.add_(1)\n return 0.2\n"
        "ops.paged_attention_prefill_infinilm(q, kc, vc, table, lens, cu_q, slopes, grow(), out)",
        f"{PREFILL}def grow():\n lens.add_(1)\n return 0.2\n"
        "ops.paged_attention_prefill_infinilm(q, kc, vc, table, b.lens, cu_q, slopes, grow(), out)",
        f"{ROPE}ops.rotary_embedding_infinilm(x, pos, sin, cos, cos.mul_(2) is None, x)",
        f"{ROPE}def swap():\n global x\n x = x + 1\n return out\n"
        "ops.rotary_embedding_infinilm(x, pos, sin, cos, True, swap())",
        f"{ROPE}ops.rotary_embedding_infinilm(x\n+ 1, pos, sin, cos, True, out)",
    ],
    ids=["lengths grow", "attribute grows", "table changes", "name is rebound", "sum over two lines"],
)
def test_awkward_arguments_reach_the_operator_as_they_did(project, source):
    project.write("a.py", PRELUDE + source)
    before = project.run("a.py")
    assert "Rewrote 1 site" in project.migrate("--write").stderr
    after = project.run("a.py")
    assert after["out"].equal(before["out"]) and after.get("x", after["out"]).equal(before.get("x", before["out"]))


def test_property_is_read_once_although_the_rewrite_uses_its_value_twice(project):
    layer = "class Layer:\n @property\n def q(self):\n  return tick(0, q)\nlayer = Layer()\n"
    call = "ops.paged_attention_prefill_infinilm(layer.q, kc, vc, table, lens, cu_q, slopes, 0.2, out)"
    project.write("a.py", PRELUDE + PREFILL + layer + call)
    project.run("a.py")
    assert "Rewrote 1 site" in project.migrate("--write").stderr
    assert project.run("a.py")["order"] == [0]


@pytest.fixture
def passed_to(project, monkeypatch):
    """A function that migrates a module, and returns by name what it then passes to a canonical operator.

    Our own operators forgive arguments that upstream's do not, so equal results cannot vouch for these.
    """

    def migrate(name, source):
        project.write("a.py", PRELUDE + source)
        project.run("a.py")
        assert "Rewrote 1 site" in project.migrate("--write").stderr
        bind, passed = signature(getattr(ops, name)).bind, {}
        monkeypatch.setattr(ops, name, lambda *args, **kwargs: passed.update(bind(*args, **kwargs).arguments))
        project.run("a.py")
        return passed

    return migrate


@pytest.mark.parametrize(
    "call",
    [
        "ops.paged_attention_prefill_infinilm(q, kc, vc, table, lens, cu_q, slopes, 0.2, out)",
        "infinicore.paged_attention_prefill(q, kc, vc, table, lens, cu_q)",
    ],
    ids=name_of,
)
def test_rewritten_prefill_bounds_its_longest_query_and_its_longest_sequence(passed_to, call):
    passed = passed_to("flash_attn_varlen_func", paged([70, 3]) + call)
    assert passed["max_seqlen_q"] >= 70 and passed["max_seqlen_k"] >= 300


@pytest.mark.parametrize(("seed", "signed"), [(2**63 - 1, 2**63 - 1), (2**63, -(2**63)), (2**64 - 5, -5)])
def test_literal_seed_becomes_the_int64_with_the_same_bits(passed_to, seed, signed):
    call = f"ops.top_k_top_p_sample_infinilm(x, k, p, {seed}, 3, out)"
    assert passed_to("top_k_top_p_sampling_from_logits", SAMPLE + call)["seed"] == signed


def test_rewritten_prefill_names_the_implementation_that_takes_a_block_table(passed_to):
    call = "ops.paged_attention_prefill_infinilm(q, kc, vc, table, lens, cu_q, slopes, 0.2, out)"
    assert passed_to("flash_attn_varlen_func", PREFILL + call).get("implementation_index") == 16


def test_one_sequences_length_cannot_be_taken_for_an_integer(passed_to):
    one = "q, table, lens, out = q[:1], table[:1], lens[:1], out[:1]\n"
    call = "ops.paged_attention_infinilm(q, kc, vc, table, lens, None, 0.2, out)"
    lengths = passed_to("flash_attn_with_kvcache", DECODE + one + call)["cache_seqlens"]
    assert not hasattr(lengths, "__index__") and lengths.shape == (1,) and lengths.data_ptr()


def test_one_k_for_all_rows_becomes_a_contiguous_one_for_each(passed_to):
    call = "ops.top_k_top_p_sample_infinilm(x, k, p, 7, 3, out)"
    top_k = passed_to("top_k_top_p_sampling_from_logits", SAMPLE + call)["top_k"]
    assert top_k.tolist() == [9] * 16 and top_k.stride() == (1,)


@pytest.mark.parametrize(("view", "in_place"), [("x", True), ("torch.randn(2, 5, 4, 8)[:, :3]", False)])
def test_rotation_is_in_place_only_if_one_stride_steps_through_all_tokens(passed_to, view, in_place):
    call = f"x = {view}\nops.rotary_embedding_infinilm(x, pos, sin, cos, True, x)"
    query = passed_to("rotary_embedding", ROPE + call)["query"]
    assert query.stride(0) == 3 * query.stride(1) and (query._base is not None) == in_place


def test_rewritten_call_stays_on_its_stream(passed_to):
    assert passed_to("fill", f"{PLAIN}\ns = 0\nops.zeros_infinilm(x, out, stream=s)").get("stream") == 0


def test_every_operator_with_a_replacement_has_a_case():
    movable = [entry for entry in ENTRIES if entry.replacement]
    assert {entry.name for entry in movable} == {name_of(statement) for _, statement in CASES}
