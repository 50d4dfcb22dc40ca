"""Which kernels an attention call gets, and that the answer is right either way."""

import pytest
import torch

pytest.importorskip("triton")

from infinishim.core.platform import H100
from infinishim.dispatch.detect import platform_of
from infinishim.kernels.attention import decode, hopper, select
from infinishim.kernels.attention.hopper import tilings, trial
from infinishim.kernels.attention.paths import slower_paths
from infinishim.kernels.attention.prefill import portable
from support import DEVICE
from support.paged import Batch
from support.prefill import attention, batched_fields, paged_fields
from support.reference import assert_matches


@pytest.fixture
def chosen(monkeypatch):
    """The names of the portable kernels that were prepared, in order."""
    names = []

    def record(name, prepare):
        return lambda *args, **options: names.append(name) or prepare(*args, **options)

    monkeypatch.setattr(decode, "prepare", record("decode", decode.prepare))
    monkeypatch.setattr(portable, "prepare", record("prefill", portable.prepare))
    monkeypatch.setattr(hopper, "is_hopper", lambda platform: False)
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


@pytest.mark.parametrize(
    ("queries", "page_size", "version", "said"),
    [
        (80, 16, (3, 6), []),
        (80, 12, (3, 6), ["prefill kernel: block size is 12"]),
        (80, 16, (3, 5), ["needs 3.6 or later"]),
        (80, 16, (3, 9), ["smaller tiles"]),
        (1, 12, (3, 6), ["decode kernel: block size is 12"]),
        (1, 16, (3, 9), []),
    ],
)
def test_a_call_that_misses_the_hopper_kernel_says_why(monkeypatch, queries, page_size, version, said):
    monkeypatch.setattr(hopper, "is_hopper", lambda platform: True)
    monkeypatch.setattr(trial, "TRITON_VERSION", version)
    monkeypatch.setattr(tilings, "TRITON_VERSION", version)
    monkeypatch.setattr(trial, "TESTED", ((3, 6), (3, 9)))
    batch = Batch([queries], [90], head_dim=128, page_size=page_size, dtype=torch.float16, device=DEVICE)
    notes = list(attention(**paged_fields(batch))[0].triton_notes(H100))
    assert len(notes) == len(said) and all(text in note.message for text, note in zip(said, notes, strict=True))


@pytest.mark.parametrize("model", [{"head_dim": 96}, {"heads": 34}], ids=str)
def test_on_hopper_some_decodes_take_the_portable_kernel_without_a_note(chosen, monkeypatch, model):
    monkeypatch.setattr(hopper, "is_hopper", lambda platform: True)
    batch = Batch([1, 1], [90, 7], device=DEVICE, **model)
    op, args = attention(**batched_fields(batch))
    op.prepare_triton(platform_of(op.q.device))(args)
    assert chosen == ["decode"] and not list(op.triton_notes(H100))
    assert_matches(batch.out, batch.expected())


def test_no_note_is_given_for_a_call_that_runs_as_fast_as_it_can(monkeypatch):
    monkeypatch.setattr(hopper, "is_hopper", lambda platform: True)
    monkeypatch.setattr(trial, "fault", lambda op, platform: "")
    monkeypatch.setattr(tilings, "TRITON_VERSION", (3, 9))
    coded = Batch([80], [90], head_dim=128, device=DEVICE)
    scales = coded.quantise(torch.int8)
    assert not list(attention(**paged_fields(coded, **scales))[0].triton_notes(H100))

    batch = Batch([1], [90], device=DEVICE)
    gapped = batched_fields(batch, q=torch.stack([batch.q, batch.q], -1)[:, None, ..., 0])
    new, angles = batch.keys[0][None, :1], batch.q.new_ones(128, 32)
    assert list(attention(**gapped)[0].triton_notes(H100))
    assert not list(attention(**gapped, k_new=new, v_new=new, cos=angles, sin=angles)[0].triton_notes(H100))


def test_a_device_lists_a_fault_that_only_decode_has(monkeypatch):
    monkeypatch.setattr(hopper, "is_hopper", lambda platform: True)
    monkeypatch.setattr(tilings, "TRITON_VERSION", (3, 6))
    monkeypatch.setattr(trial, "fault", lambda op, platform: "it is off" * op.is_decode)
    assert slower_paths(DEVICE, H100) == ["runs the portable decode kernel: it is off"]


def test_a_device_lists_the_slower_paths_that_it_takes(monkeypatch):
    monkeypatch.setattr(select, "needs_tritons_launcher", lambda device: True)
    kernel, launch = slower_paths(DEVICE, H100._replace(capability=(8, 0)))
    assert "needs a Hopper GPU" in kernel and "launches through Triton" in launch
