import math

import pytest
import torch

from infinishim.compat.infini import ops
from infinishim.kernels import launch
from infinishim.routing import explain, policy
from support import DEVICE
from support.operators import blank, ints, randn, spread
from support.sampling import LOGITS, share_at, token_at

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # the interpreter's NumPy, on inf - inf

LIMITS = [(40, 0.9), (200, 0.95), (700, 0.8), (0, 0.9), (0, 1.0)]
"""A short shortlist, a long one, and three searches through the histogram."""


def draw(logits, k, p, seed=1, offset=0, out=None, provider="native"):
    out = blank(len(logits), dtype=torch.int32) if out is None else out
    args = logits, k, p, None, "top_k_first", True, False, seed, offset, out
    with policy(providers=[provider]):
        assert explain(ops.top_k_top_p_sampling_from_logits, *args).provider == provider
        ops.top_k_top_p_sampling_from_logits(*args)
    return out.tolist()


def expected(logits, k, p, seed=1, offset=0):
    rows = zip(logits.tolist(), k.expand(len(logits)).tolist(), p.expand(len(logits)).tolist(), strict=True)
    return [token_at(*row, share_at(seed, offset + at)) for at, row in enumerate(rows)]


def limits(pairs):
    return ints([k for k, _ in pairs]), ints([p for _, p in pairs], torch.float32)


def _case(kind, pair):
    """The interpreter takes a second for a row, so it gets each way through the kernels once."""
    interpreted = {
        "normal": [(40, 0.9), (700, 0.8)], "ties": [(200, 0.95), (0, 0.9)], "zeros of both signs": [(40, 0.9)],
        "mostly banned": [(700, 0.8)], "all banned": [(0, 1.0)], "some forced": [(40, 0.9)],
    }  # fmt: skip
    marks = () if pair in interpreted.get(kind, ()) else pytest.mark.gpu
    return pytest.param(kind, pair, marks=marks, id=f"{kind}-{pair}")


@pytest.mark.parametrize(("kind", "pair"), [_case(kind, pair) for kind in LOGITS for pair in LIMITS])
def test_kernels_draw_the_token_that_sorting_does(kind, pair):
    # With 9,000 tokens every lane has a group, and a small top-k leaves a short list.
    logits = LOGITS[kind](randn(1, 9000 if kind == "normal" else 900))
    k, p = limits([pair])
    assert draw(logits, k, p, len(kind), 3) == expected(logits, k, p, len(kind), 3)


def test_strided_tensors_and_limits_beyond_their_range():
    logits = spread(randn(4, 77, dtype=torch.bfloat16))
    k, p = map(spread, limits([(1, 0.5), (2**40, 1e-9), (-3, 0.0), (77, math.nan)]))
    out = spread(blank(4, dtype=torch.int16))
    assert draw(logits, k, p, -5, 2**64 - 2, out) == expected(logits, k, p, -5, 2**64 - 2)


def test_one_limit_serves_all_rows_and_a_nucleus_may_end_exactly_on_a_token():
    logits, k, p = torch.zeros(4, 4, device=DEVICE), torch.tensor(0), torch.tensor([0.5])
    tokens = draw(logits, k, p)
    assert tokens == expected(logits, k, p)
    assert set(tokens) == {0, 1}


def test_unseeded_draws_are_those_of_plain_torch():
    logits, (k, p) = randn(2, 100), limits([(50, 0.9)] * 2)
    tokens = []
    for provider in ("native", "sdpa"):
        torch.manual_seed(4)
        tokens.append(draw(logits, k, p, None, None, provider=provider))
    assert tokens[0] == tokens[1]


def test_unchecked_nan_is_never_drawn_and_a_row_of_nothing_else_gives_token_0():
    logits, (k, p) = randn(4, 300), limits([(5, 0.9), (0, 0.9)] * 2)
    logits[:2, ::2], logits[2:] = math.nan, math.nan
    assert draw(logits, k, p) == [*expected(logits[:2].nan_to_num(-math.inf), k[:2], p[:2]), 0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("rows", "vocabulary"), [(1, 151_936), (64, 151_936), (300, 50_257)])
def test_kernels_and_plain_torch_agree_on_whole_vocabularies(rows, vocabulary, dtype):
    for seed, make in enumerate(LOGITS.values()):
        logits = make(randn(rows, vocabulary)).to(dtype)
        k, p = limits([LIMITS[(seed + row) % len(LIMITS)] for row in range(rows)])
        assert draw(logits, k, p, seed) == draw(logits, k, p, seed, provider="sdpa")


@pytest.mark.gpu
def test_new_sizes_compile_nothing():
    def variants():
        return len(launch._VARIANTS)

    draw(randn(2, 1024), *limits(LIMITS[:2]))
    before = variants()
    for rows, vocabulary in ((1, 32_000), (16, 151_936), (137, 4), (3, 262_144)):
        draw(randn(rows, vocabulary), *limits([LIMITS[3]] * rows), seed=None if rows == 3 else rows)
    assert variants() == before


@pytest.mark.gpu
@pytest.mark.parametrize("kind", LOGITS)
def test_kernels_and_plain_torch_agree_on_any_limits(kind):
    """Short rows have heavy tokens, so a search often ends in another bin than its target alone would say."""
    for seed, vocabulary in enumerate((300, 1000, 8000)):
        logits = LOGITS[kind](randn(2000, vocabulary))
        k, p = torch.randint(2 * vocabulary, (2000,)).to(DEVICE), 1.1 * torch.rand(2000, device=DEVICE)
        assert draw(logits, k, p, seed) == draw(logits, k, p, seed, provider="sdpa")
