"""The operators whose calls no canonical one takes as they are, and the platforms that a rewrite is good for."""

import math
import re

import pytest
import torch

from infinishim.routing import policy
from infinishim.routing.catalogue import ENTRIES
from infinishim.routing.ledger import counting
from support.project import HEADER, decodes

TOP = f"{HEADER}from infinishim.compat import infinicore\nF = infinicore.nn.functional\n"


def migrated(project, source, *options, **given):
    """The module's function `f`, before and after. `given` are the arguments of the call that is recorded."""
    project.write("a.py", f"{TOP}def f({', '.join(given)}):\n    {source}\nif given:\n    f(**given)\n")
    before = project.run("a.py", given=given)["f"]
    result = project.migrate("--write", *options)
    assert "Rewrote 1 site" in result.stderr, result.stderr
    assert project.report()["sites"] == []
    return before, project.run("a.py", given=None)["f"]


def words(result):
    return " ".join(result.stderr.split())


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize(
    "call", ["ops.kv_caching_infinilm(k, v, past, kc, vc)", "infinicore.kv_caching(kc, vc, k, v, past)"]
)
def test_rewritten_kv_caching_appends_after_each_sequences_past(project, call, tokens):
    (k, v), (kc, vc), past = torch.randn(2, 2, 2, tokens, 4), torch.randn(2, 2, 2, 6, 4), torch.tensor([6 - tokens, 0])
    _, append = migrated(project, call, k=k, v=v, past=past, kc=kc.clone(), vc=vc.clone())
    expected = torch.stack([kc, vc])
    for sequence, first in enumerate(past.tolist()):
        expected[:, sequence, :, first : first + tokens] = torch.stack([k[sequence], v[sequence]])
    append(k, v, past, kc, vc)
    assert torch.stack([kc, vc]).equal(expected)
    for outside in ([7 - tokens, 0], [0, -1]):  # whose slots would be the other sequence's
        with pytest.raises((ValueError, IndexError)):
            append(-k, -v, torch.tensor(outside), kc, vc)
        assert torch.stack([kc, vc]).equal(expected)


@pytest.mark.parametrize("positions", [[4, 0, 2], [[4, 0, 2], [1, 1, 3]]], ids=["shared", "per sequence"])
@pytest.mark.parametrize(
    ("call", "pairs_neighbours"),
    [
        ("return F.rope(x, pos, sin, cos)", False),
        ("return F.rope(x, pos, sin, cos, F.RopeAlgo.GPT_J, out=x)", True),
        ("ops.rotary_embedding_infinilm(x, pos, sin, cos, False, x); return x", False),
        ("y = x * 0\n    ops.rotary_embedding_infinilm(x, pos, sin, cos, True, y); return y", True),
    ],
)
def test_rewritten_rope_turns_each_pair_by_its_angle(project, call, pairs_neighbours, positions):
    x, angles, pos = torch.randn(2, 3, 2, 8), torch.randn(5, 4), torch.tensor(positions, dtype=torch.int32)
    _, rotate = migrated(project, call, x=x.clone(), pos=pos, sin=angles.sin(), cos=angles.cos())

    def as_complex(tensor):
        return torch.complex(*((tensor[..., ::2], tensor[..., 1::2]) if pairs_neighbours else tensor.chunk(2, -1)))

    expected = as_complex(x) * torch.exp(1j * angles[pos])[..., None, :]
    torch.testing.assert_close(as_complex(rotate(x, pos, angles.sin(), angles.cos())), expected)


def test_no_recipe_is_applied_to_a_site_with_more_layouts_than_the_ledger_lists(project, monkeypatch):
    for limit in ("SIZED_LAYOUTS", "LAYOUTS"):
        monkeypatch.setattr(counting, limit, 1)
    call = "F.rope(torch.ones(1, 2, 4).to(dtype), torch.tensor([0]), torch.ones(1, 2), torch.ones(1, 2))"
    project.write("a.py", f"{TOP}for dtype in torch.float32, torch.float16, torch.bfloat16:\n    {call}\n")
    project.run("a.py")
    assert "[too-many-layouts]" in project.migrate().stderr


@pytest.mark.parametrize(
    ("tokens", "pos"),
    [((1,), torch.tensor([2]).int()), ((1, 1), torch.tensor([2])), ((1, 1), torch.tensor([[0, 1, 2]])[:, 2:])],
    ids=["int32", "shared", "narrowed"],
)
def test_rewritten_rope_of_one_token_keeps_to_upstreams_contiguity(project, tokens, pos):
    given = {"x": torch.randn(*tokens, 2, 8), "pos": pos, "sin": torch.randn(5, 4), "cos": torch.randn(5, 4)}
    before, after = migrated(project, "return F.rope(x, pos, sin, cos)", **given)
    with policy(target="infiniops"):
        torch.testing.assert_close(after(**given), before(**given))


SAMPLERS = [
    "out = torch.tensor(-1)\n    ops.random_sample_infinilm(logits, r, p, k, t, out)\n    return out",
    "return F.random_sample(logits, r, p, k, t)",
]


@pytest.fixture(params=SAMPLERS, ids=["operator", "entry point"])
def samplers(project, request):
    return migrated(project, request.param, "--unsafe-fixes", logits=torch.randn(9), r=0.5, p=0.9, k=4, t=1.0)


@pytest.mark.parametrize("call", SAMPLERS)
def test_sampler_moves_only_under_unsafe_fixes_and_both_runs_say_how_results_change(project, call):
    project.write("a.py", source := f"{TOP}def f(logits, r, p, k, t):\n    {call}\n")
    refusal = words(project.migrate("--write"))
    assert project.read("a.py") == source
    assert "[changes-results]" in refusal and "the tokens differ" in refusal and "pass --unsafe-fixes" in refusal
    assert re.search("results change: .* the tokens differ", words(project.migrate("--write", "--unsafe-fixes")))


def test_rewritten_sampler_picks_as_before_when_greedy(samplers):
    logits = torch.tensor([0.0, -math.inf, 2.0, 1.9, 2.0])
    for scalars in [(0.0, 0.9, 4, 1.0), (0.9, 0.0, 4, 1.0), (0.9, 0.9, 1, 1.0), (0.9, 0.9, 4, 0.0)]:
        before, after = (sample(logits, *scalars) for sample in samplers)
        assert (after.item(), after.shape, after.dtype) == (2, before.shape, before.dtype) and before == 2


@pytest.mark.parametrize(
    ("p", "k", "t", "shares"),
    [
        (1.0, 99, 1.0, [0.1, 0.4, 0.2, 0.3]),
        (1.0, -1, 1.0, [0.1, 0.4, 0.2, 0.3]),
        (1.0, 2, 0.5, [0, 16 / 25, 0, 9 / 25]),
        # Of the whole vocabulary 0.75 takes three tokens. Of the top three it would take two.
        (0.75, 3, 1.0, [0, 4 / 9, 2 / 9, 3 / 9]),
        (0.6, 3, 1.0, [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_rewritten_sampler_draws_the_same_tokens_by_their_probabilities_and_repeats(project, p, k, t, shares):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log()
    before, after = migrated(project, SAMPLERS[1], "--unsafe-fixes", logits=logits, r=0.5, p=p, k=k, t=t)
    old, new = ([int(sample(logits, r / 301, p, k, t)) for r in range(1, 301)] for sample in (before, after))
    assert set(new) == set(old)
    assert [new.count(token) / 300 for token in range(4)] == pytest.approx(shares, abs=0.08)
    assert new[:20] == [int(after(logits, r / 301, p, k, t)) for r in range(1, 21)]


def test_every_recipe_is_tested_here():
    assert {entry.name for entry in ENTRIES if entry.recipe} == {
        *("kv_caching", "kv_caching_infinilm", "rope", "rotary_embedding_infinilm"),
        *("random_sample", "random_sample_infinilm"),
    }


@pytest.fixture
def decode_and_relu(project):
    project.write("a.py", decodes(("page_size=256", 1)) + "ops.relu_infinilm(b.out, b.out)\n")
    project.run("a.py")
    return project


@pytest.mark.parametrize("platform", ["iluvatar", "MetaX", "moore", "cpu"])
def test_decode_stays_on_a_platform_without_its_replacement(decode_and_relu, platform):
    said = words(decode_and_relu.migrate("--write", "--platform", platform))
    assert f"[platform] upstream has no flash_attn_with_kvcache for {platform.lower()}; it exists for nvidia" in said
    assert re.findall(r"ops\.(\w+)\(", decode_and_relu.read("a.py")) == ["paged_attention_infinilm", "relu"]


def test_platform_that_has_the_replacement_is_told_its_build_options(decode_and_relu):
    said = words(decode_and_relu.migrate("--platform", "nvidia"))
    assert "What the build for nvidia needs flash_attn_with_kvcache: WITH_LINKED=ON and a flash-attn wheel" in said
    assert "Would rewrite 2 sites" in said


def test_without_a_platform_it_says_where_each_replacement_exists_and_where_not(decode_and_relu):
    assert (
        "flash_attn_with_kvcache: nvidia with WITH_LINKED=ON and a flash-attn wheel. "
        "Not iluvatar, metax, moore, where the old operator runs relu: nvidia, iluvatar, metax, moore, cpu;"
    ) in words(decode_and_relu.migrate())


def test_unknown_platform_is_refused_before_anything_is_written(decode_and_relu):
    result = decode_and_relu.migrate("--write", "--platform", "cuda")
    assert result.exit_code == 2 and "--platform is 'cuda'; needs one of nvidia" in result.stderr
    assert "relu_infinilm" in decode_and_relu.read("a.py")
