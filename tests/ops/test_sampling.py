import itertools
import math
import random

import pytest
import torch

from infinishim import legacy
from infinishim.compat.infini import ops
from infinishim.compat.infinicore.nn import functional
from infinishim.routing import InvalidCallError, explain, policy
from support import DEVICE
from support.operators import assert_near, blank, ints, randn, softmax, spread


def pick(logits, *scalars, dtype=torch.int64):
    out = blank(dtype=dtype)
    ops.random_sample_infinilm(logits, *scalars, out)
    return out.item()


def draw(logits, k=None, p=None, seed=1, offset=0):
    out = blank(len(logits), dtype=torch.int32)
    ops.top_k_top_p_sample_infinilm(logits, k, p, seed, offset, out)
    return out.tolist()


def logits_of(*probabilities, rows=None):
    logits = torch.tensor(probabilities, device=DEVICE).log()
    return logits if rows is None else logits.expand(rows, -1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_random_sample_follows_the_definition(dtype):
    logits, numbers = randn(300, dtype=dtype), random.Random(0)
    values = logits.tolist()
    order = sorted(range(300), key=lambda token: -values[token])
    for topk in (2, 7, 50, 300, 1000):
        at, topp, temperature = numbers.random(), numbers.random(), 0.3 + numbers.random()
        mass = list(itertools.accumulate(math.exp((values[token] - max(values)) / temperature) for token in order))
        threshold = at * min(topp * mass[-1], mass[min(topk, 300) - 1])
        expected = next(token for token, total in zip(order, mass, strict=True) if total >= threshold)
        assert pick(logits, at, topp, topk, temperature) == expected


def test_random_sample_takes_top_p_of_the_whole_vocabulary():
    # Renormalised over the top two, the threshold would be 0.99 * 0.5 * 0.7, and the first token would reach it.
    assert pick(logits_of(0.4, 0.3, 0.2, 0.1), 0.99, 0.5, 2, 1.0) == 1


@pytest.mark.parametrize("scalars", [(0, 0.9, 3, 1), (0.9, 0, 3, 1), (0.9, 0.9, 1, 1), (0.9, 0.9, 3, 1e-60)])
@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.uint32], ids=str)
def test_greedy_settings_pick_the_first_maximum(scalars, dtype):
    assert pick(logits_of(0.1, 0.3, 0.3, 0.3), *scalars, dtype=dtype) == 1


def test_infinite_logits_ban_or_force_a_token():
    assert pick(logits_of(0.0, 0.5, 0.0, 0.5), 1.0, 1.0, 4, 1.0) == 3
    assert pick(logits_of(0.2, math.inf, 0.5), 1.0, 1.0, 3, 1.0) == 1
    assert set(draw(logits_of(0.0, 0.5, 0.0, 0.5, rows=64))) == {1, 3}
    assert set(draw(logits_of(math.nan, 0.5, rows=8))) <= {0, 1}


@pytest.mark.parametrize(
    ("scalars", "message"),
    [((0.5, 0.9, 0, 1.0), "topk is 0"), ((0.5, 0.9, 3, -1.0), "temperature is -1"), ((math.nan, 1, 3, 1), "is nan")],
)
def test_bad_sampling_scalar_is_refused_after_a_good_call(scalars, message):
    logits = randn(5)
    pick(logits, 0.5, 0.9, 3, 1.0)
    with pytest.raises(InvalidCallError, match=message):
        pick(logits, *scalars)


def test_infinicore_takes_a_negative_top_k_for_no_limit_and_reads_none_when_greedy():
    logits = logits_of(0.3, 0.4, 0.2, 0.1)
    assert functional.random_sample(logits, 0.99, 1.0, -1, 1.0) == 3
    assert functional.random_sample(logits, 0.99, 1.0, 0, 0.0) == 1
    with pytest.raises(InvalidCallError, match="topk is 0; needs at least 1, or -1"):
        functional.random_sample(logits, 0.99, 1.0, 0, 1.0)


def test_output_too_narrow_for_the_vocabulary_is_refused():
    with pytest.raises(InvalidCallError, match="out is int8; needs a dtype that holds token 128"):
        pick(randn(129), 0.5, 0.9, 3, 1.0, dtype=torch.int8)


@pytest.mark.parametrize(
    ("k", "p", "kept"),
    [
        (None, None, [0, 1, 2, 3]),
        (2, None, [1, 3]),
        (0, 0.0, [0, 1, 2, 3]),
        (9, 1.0, [0, 1, 2, 3]),
        (-1, 0.75, [1, 2, 3]),
        (3, 0.75, [1, 3]),
        (4, 0.01, [1]),
    ],
)
def test_draws_follow_the_probabilities_of_the_kept_tokens(k, p, kept):
    probabilities = torch.tensor([0.1, 0.4, 0.2, 0.3])
    k, p = (None if limit is None else torch.tensor([limit]) for limit in (k, p))  # on the CPU, whatever DEVICE is
    tokens = torch.tensor(draw(logits_of(*probabilities.tolist(), rows=8000), k, p))
    assert tokens.unique().tolist() == kept
    assert_near(tokens.bincount()[kept] / 8000, probabilities[kept] / probabilities[kept].sum(), 0, 0.02)


def test_each_row_has_its_own_limits():
    logits = spread(logits_of(0.1, 0.4, 0.2, 0.3, rows=600).half())
    tokens = draw(logits, ints([1, 2, 4] * 200, torch.int32), ints([1, 1, 0.8] * 200, torch.bfloat16))
    assert [set(tokens[row::3]) for row in range(3)] == [{1}, {1, 3}, {1, 2, 3}]


@pytest.mark.parametrize("seed", [0, 2**63, 2**64 - 1])
def test_seed_and_offset_alone_fix_the_draws(seed):
    logits = torch.zeros(40, 50, device=DEVICE)
    generator = torch.cuda if DEVICE == "cuda" else torch
    states = generator.get_rng_state(), random.getstate()
    first = draw(logits, seed=seed)
    assert first == draw(logits, seed=seed) == draw(logits.cpu().to(DEVICE), seed=seed)
    assert first != draw(logits, seed=seed ^ 1)
    assert first[7:] == draw(logits, seed=seed, offset=7)[:-7]
    assert generator.get_rng_state().equal(states[0])
    assert random.getstate() == states[1]


def test_unsigned_seed_draws_as_its_signed_twin_does_in_the_replacement_and_compiled():
    logits, k, p = randn(40, 50), ints([20] * 40), ints([0.9] * 40, torch.float32)
    canonical, compiled = blank(2, 40, dtype=torch.int32)
    ops.top_k_top_p_sampling_from_logits(logits, k, p, None, "top_k_first", True, False, -2, 4, canonical)
    sample = torch.compile(ops.top_k_top_p_sample_infinilm, fullgraph=True, backend="aot_eager")
    sample(logits, k, p, 2**64 - 2, 4, compiled)
    assert draw(logits, k, p, 2**64 - 2, 4) == canonical.tolist() == compiled.tolist()


def test_compiled_sampler_takes_new_numbers_without_compiling_again():
    logits = randn(500)
    eager, compiled = blank(2, 12, dtype=torch.int32)
    torch.compiler.reset()
    sample = torch.compile(lambda *args: ops.random_sample_infinilm(*args), fullgraph=True, backend="aot_eager")
    out = compiled.new_empty(())
    for step in range(12):
        numbers = 0.03 + step / 13, 0.99 - step / 100, 100 + step, 0.7 + step / 10
        ops.random_sample_infinilm(logits, *numbers, eager[step])
        with torch.compiler.set_stance("default" if step < 2 else "fail_on_recompile"):
            sample(logits, *numbers, out)
        compiled[step] = out
    assert compiled.equal(eager)
    assert len(eager.unique()) > 6


def test_unseeded_sampler_follows_torchs_generator():
    logits, outs = torch.zeros(40, 50, device=DEVICE), blank(3, 40, dtype=torch.int32)
    for seed, out in zip((1, 1, 2), outs, strict=True):
        torch.manual_seed(seed)
        ops.top_k_top_p_sampler(logits, None, None, out)
    assert outs[0].equal(outs[1])
    assert not outs[0].equal(outs[2])


SAMPLERS = {
    "random_sample_infinilm": lambda x, k, p, out: ops.random_sample_infinilm(x[1], 0.5, 0.9, 3, 1.0, out[0]),
    "greedy": lambda x, k, p, out: ops.random_sample_infinilm(x[1], 0.5, 0.9, 1, 1.0, out[0]),
    "infinicore": lambda x, k, p, out: functional.random_sample(x[1], 0.5, 0.9, 3, 1.0, out=out[0]),
    "top_k_top_p_sample_infinilm": lambda x, k, p, out: ops.top_k_top_p_sample_infinilm(x, k, p, 1, 0, out),
    "legacy": lambda x, k, p, out: legacy.top_k_top_p_sample_infinilm(x.double(), None, None, 1, 0, out),
    "top_k_top_p_sampler": ops.top_k_top_p_sampler,
    "top_k_top_p_sampling_from_logits": lambda x, k, p, out: ops.top_k_top_p_sampling_from_logits(
        x, k, p, None, "top_k_first", True, False, 1, 0, out
    ),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_checked_mode_names_a_nan_logit_and_writes_no_token(name):
    logits, k, p, out = randn(2, 9), ints([3, 3]), ints([0.9, 0.9], torch.float32), ints([-1, -1], torch.int32)
    logits[:, 0] = -math.inf
    with policy(check=True):
        SAMPLERS[name](logits, k, p, out.clone())
        logits[1, 4] = math.nan
        with pytest.raises(InvalidCallError, match=r"logits\[(1, )?4\] is NaN"):
            SAMPLERS[name](logits, k, p, out)
    assert out.tolist() == [-1, -1]


def test_missing_filter_keeps_the_sampler_on_legacy():
    decision = explain(ops.top_k_top_p_sample_infinilm, randn(2, 5), ints([1]), None, 0, 0, ints([0, 0], torch.int32))
    assert [str(reason) for reason in decision.reasons] == ["[missing-filter] p is None; needs a tensor"]


def experts(logits, topk, bias=None, is_padding=None, renormalize=False, dtype=torch.int32):
    outs = [blank(len(logits), topk, dtype=kind) for kind in (torch.float32, dtype, torch.int32)]
    ops.topk_softmax(logits, bias, is_padding, renormalize, *outs)
    return outs


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.usefixtures("either_kernel")
def test_strided_topksoftmax_stays_on_legacy_and_breaks_ties_to_the_lower_index(norm, dtype):
    logits = spread(torch.randint(4, (2, 60)).to(DEVICE, dtype))
    args = logits, 20, norm, spread(blank(2, 20)), spread(blank(2, 20, dtype=torch.int32))
    codes = {reason.code for reason in explain(ops.topksoftmax_infinilm, *args).reasons}
    assert codes == ({"not-contiguous", "dtype"} if dtype == torch.float64 else {"not-contiguous"})
    ops.topksoftmax_infinilm(*args)
    order = [sorted(range(60), key=lambda expert: -row[expert])[:20] for row in logits.tolist()]
    weights = softmax(logits.double()).gather(1, ints(order))
    assert args[4].tolist() == order
    assert_near(args[3], weights / weights.sum(1, keepdim=True) if norm else weights, 1e-6)


@pytest.mark.parametrize(("dtype", "padded"), [(torch.int32, -1), (torch.int64, -1), (torch.uint32, 2**32 - 1)])
@pytest.mark.usefixtures("either_kernel")
def test_bias_picks_experts_but_not_weights_and_padding_only_marks_indices(dtype, padded):
    bias, is_padding = ints([0, 0, 1], torch.float32), ints([0, 1], torch.bool)
    weights, indices, sources = experts(logits_of(0.3, 0.5, 0.2, rows=2), 2, bias, is_padding, dtype=dtype)
    assert_near(weights, torch.tensor([[0.2, 0.5]] * 2), 1e-6)
    assert indices.tolist() == [[2, 1], [padded, padded]]
    assert sources.tolist() == [[0, 2], [1, 3]]


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
def test_non_finite_gates_and_biases_still_give_distinct_experts():
    logits = torch.cat([logits_of(0.1, 0.2, 0.3, 0.4, rows=1), logits_of(math.nan, 1, 1, 1, rows=1)])
    bias = ints([math.nan, -math.inf, 0, math.nan], torch.float32)
    weights, indices, _ = experts(logits, 3, bias, renormalize=True)
    assert indices.tolist() == [[2, 0, 1]] * 2
    assert_near(weights, torch.tensor([[3 / 6, 1 / 6, 2 / 6], [0, 0, 0]]), 1e-6)


def test_gating_takes_no_tokens_but_not_more_experts_than_exist():
    assert experts(randn(0, 4), 2)[0].shape == (0, 2)
    with pytest.raises(InvalidCallError, match="needs 1 to 4 columns"):
        experts(randn(2, 4), 5)
