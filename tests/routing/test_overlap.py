import itertools
import random

import pytest
import torch

from infinishim.core.aliasing import overlaps
from infinishim.dispatch.arguments import describe
from support import DEVICE
from support.paged import Batch
from support.reference import assert_matches
from support.routes import OURS, only, prefill_call, run


def test_overlap_agrees_with_listing_every_byte():
    rng, memory, verdicts = random.Random(0), torch.zeros(4096, dtype=torch.uint8), set()

    def random_view():
        rank = rng.randint(1, 3)
        shape, strides = [rng.randint(1, 4) for _ in range(rank)], [rng.randint(0, 12) for _ in range(rank)]
        view = memory.view(rng.choice([torch.int16, torch.int32])).as_strided(shape, strides, rng.randint(0, 20))
        starts = (sum(map(int.__mul__, index, strides)) for index in itertools.product(*map(range, shape)))
        return view, {
            view.data_ptr() + start * view.itemsize + byte for start in starts for byte in range(view.itemsize)
        }

    for _ in range(2000):
        (first, first_bytes), (second, second_bytes) = random_view(), random_view()
        verdict = overlaps(describe("a", 0, first), describe("b", 1, second), first.data_ptr() - second.data_ptr())
        assert verdict == bool(first_bytes & second_bytes)
        verdicts.add(verdict)
    assert verdicts == {True, False}


@pytest.mark.parametrize("route", OURS)
@pytest.mark.parametrize("shift", [0, 1])
def test_out_that_overlaps_q_gets_the_right_answer_and_a_warning(shift, route):
    batch = Batch([2, 3], [9, 20], device=DEVICE)
    expected, rows = batch.expected(), torch.cat([batch.q, batch.q[:1]])
    with only(route):
        for _ in range(3):
            run(*prefill_call(batch))
        batch.q, batch.out = rows[:5], rows[shift : shift + 5]
        with pytest.warns(RuntimeWarning, match="out overlaps q") as caught:
            assert_matches(run(*prefill_call(batch)), expected)
    assert {each.filename for each in caught if each.category is RuntimeWarning} == {run.__code__.co_filename}


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_out_interleaved_with_q_in_one_buffer_is_written_directly():
    batch = Batch([200, 3], [200, 20])
    batch.q, batch.out = torch.cat([batch.q, batch.out], dim=1).chunk(2, dim=1)
    assert_matches(run(*prefill_call(batch)), batch.expected())
