"""Which kernels an attention call gets, and that the answer is right either way."""

import pytest
import torch

pytest.importorskip("triton")

from infinishim.dispatch.detect import platform_of
from infinishim.kernels.attention import decode, prefill
from support import DEVICE
from support.paged import Batch
from support.prefill import attention, paged_fields
from support.reference import assert_matches


@pytest.fixture
def chosen(monkeypatch):
    """The names of the kernels that were prepared, in order."""
    names = []

    def record(name, prepare):
        return lambda *args, **options: names.append(name) or prepare(*args, **options)

    monkeypatch.setattr(decode, "prepare", record("decode", decode.prepare))
    monkeypatch.setattr(prefill, "prepare", record("prefill", prefill.prepare))
    return names


@pytest.mark.parametrize(
    ("q_lens", "width", "hints", "kernels"),
    [
        ([1, 1, 1], 20, {}, ["decode"]),
        ([3, 0, 0], 20, {}, ["decode"]),
        ([1, 40, 2], 20, {}, ["prefill"]),
        ([1, 40, 2], 20, {"max_q": 1}, ["decode"]),
        ([1, 40, 9], 600, {}, ["prefill"]),
        ([1, 40, 2], 600, {"max_k": 30}, ["prefill"]),
        ([1, 1, 1], 20, {"batch_invariant": True}, ["prefill"]),
        ([40, 40, 40], 600, {"max_q": 40}, ["prefill"]),
    ],
)
def test_metadata_picks_the_kernels_and_hints_never_change_the_answer(chosen, q_lens, width, hints, kernels):
    batch = Batch(q_lens, [270, 40, 9], heads=2, kv_heads=1, device=DEVICE)
    table = torch.nn.functional.pad(batch.table, (0, width - batch.table.shape[1]), value=-1)
    op, args = attention(**paged_fields(batch, table=table, **hints))
    op.prepare_triton(platform_of(op.q.device))(args)
    assert chosen == kernels
    assert_matches(batch.out, batch.expected())
