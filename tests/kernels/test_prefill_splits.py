"""A prefill whose tiles cannot fill the device splits its keys, within a bounded scratch."""

import pytest
import torch

pytest.importorskip("triton")

from infinishim.core.platform import H100
from infinishim.dispatch.detect import platform_of
from infinishim.kernels.attention import hopper, merge
from infinishim.kernels.attention.notes import NOTE
from infinishim.kernels.attention.prefill import division, launches, portable
from infinishim.kernels.attention.prefill.division import Shape, divide, suits_line
from infinishim.kernels.attention.prefill.schedule import MERGED, PLANNED, RECORD, UNITS, WAVE, WHOLE, schedule_words
from infinishim.kernels.launch import Launch
from support import DEVICE
from support.paged import Batch
from support.prefill import attention, dense_fields, kernel_names, packed_fields, paged_fields, prepare_prefill
from support.reference import assert_matches


@pytest.fixture(autouse=True)
def _off_the_line(monkeypatch):
    """Hopper's kernel would take these small batches along decode's line, which has tests of its own."""
    if hopper.is_hopper(platform_of(DEVICE if DEVICE == "cpu" else "cuda:0")):
        for rule in ("suits_line", "is_thin"):
            monkeypatch.setattr(f"infinishim.kernels.attention.hopper.launches.{rule}", lambda *_: False)


@pytest.fixture
def planned(monkeypatch):
    for rule in ("_needs_no_split", "_suits_wave"):
        monkeypatch.setattr(division, rule, lambda *_: False)


def batch_of(q_lens, kv_lens, **options):
    return Batch(
        q_lens,
        kv_lens,
        **{"heads": 2, "kv_heads": 1, "head_dim": 64, "dtype": torch.float16, "device": DEVICE, **options},
    )


def sized(sequences, tokens, keys=16, **hints):
    """A call with 32/8 heads of 64 and these bounds, whose tensors take no memory."""
    fields = paged_fields(batch_of([1] * sequences, [1] * sequences, heads=32, kv_heads=8, page_size=16), **hints)
    fields |= {name: fields[name][:1].expand(tokens, -1, -1) for name in ("q", "out")}
    fields |= {name: fields[name][:1].expand(keys // 16, -1, -1, -1) for name in ("k", "v")}
    return attention(**fields | {"table": fields["table"][:, :1].expand(-1, keys // 16)})[0]


def run(fields, multiprocessors=3):
    """Makes the call on a scratch full of NaN. Returns its kernels' names, and the schedule's header."""
    op, args = attention(**fields)
    steps = prepare_prefill(op, platform_of(op.q.device)._replace(multiprocessors=multiprocessors))
    (spec,) = steps.scratch
    memory = torch.full((spec.numel + 4096,), torch.nan, device=DEVICE)
    for launch in steps.steps:
        launch([*args, memory[: spec.numel]])
    assert memory[spec.numel :].isnan().all()
    return kernel_names(steps), memory.view(torch.int32)


def assert_split_in_one_wave(fields):
    """Returns how many pieces each worker's tile has."""
    names, words = run(fields, multiprocessors=16)
    assert names[1:] == ["merge_pieces"]
    return words[schedule_words(attention(**fields)[0].batch, 0) :: NOTE.value].tolist()


@pytest.mark.parametrize("form", [paged_fields, packed_fields])
@pytest.mark.parametrize("left", [-1, 200])
def test_few_tiles_are_split_without_a_plan(form, left):
    batch = batch_of([2, 7, 0, 1], [30, 1300, 9, 0])
    lse = torch.full((2, 10), torch.nan, device=DEVICE)
    assert_split_in_one_wave(form(batch, lse=lse, window_left=left))
    expected, expected_lse = batch.expected_with_lse(window=(left, -1))
    assert_matches(batch.out, expected)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-4, atol=1e-4)


def test_a_wave_gives_each_sequence_workers_by_its_length():
    batch = batch_of([5, 3, 4], [3000, 100, 1000], page_size=256)
    pieces = assert_split_in_one_wave(paged_fields(batch))
    long, short, middling = pieces[0], pieces[pieces[0]], pieces[pieces[0] + 1]
    assert short == 1 < middling and 2 * middling < long <= 3 * middling
    assert_matches(batch.out, batch.expected())


def test_sequences_of_several_tiles_and_kv_heads_share_a_wave():
    batch = batch_of([70, 1], [900, 1500], heads=4, kv_heads=2, page_size=64)
    assert assert_split_in_one_wave(paged_fields(batch))[0] > 1
    assert_matches(batch.out, batch.expected())


def test_batched_queries_are_split_without_a_plan():
    batch = batch_of([3, 3], [1300, 40])
    assert_split_in_one_wave(dense_fields(batch, rows=[1, 0], pads=[5, 0]))
    assert_matches(batch.out, batch.expected())


def test_merging_a_wave_leaves_the_rows_outside_the_offsets():
    batch = batch_of([2, 6, 3], [9, 1300, 9])
    assert_split_in_one_wave(paged_fields(batch, cu_q=batch.cu_q[1:3], kv_lens=batch.lens[1:2], table=batch.table[1:2]))
    assert_matches(batch.out[2:8], batch.expected()[2:8])
    assert batch.out[:2].isnan().all() and batch.out[8:].isnan().all()


@pytest.mark.parametrize("form", [paged_fields, packed_fields])
@pytest.mark.parametrize("left", [-1, 2000])
def test_short_turn_after_a_long_prefix_is_split_and_its_short_neighbours_are_not(planned, form, left):
    batch = batch_of([2, 7, 0, 1], [30, 2600, 9, 0])
    lse = torch.full((2, 10), torch.nan, device=DEVICE)
    _, header = run(form(batch, lse=lse, window_left=left))
    assert header[UNITS.value] > 3 and header[MERGED.value] == 7
    expected, expected_lse = batch.expected_with_lse(window=(left, -1))
    assert_matches(batch.out, expected)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-4, atol=1e-4)


def test_batch_wider_than_the_planners_small_case_is_answered(planned):
    batch = batch_of([1] * 17 + [3], [5] * 17 + [2000], page_size=256)
    assert run(paged_fields(batch))[1][MERGED.value] == 3
    assert_matches(batch.out, batch.expected())


@pytest.mark.parametrize("in_wave", [False, True])
def test_offsets_that_fall_cannot_make_the_pieces_outgrow_the_scratch(monkeypatch, in_wave, planned):
    monkeypatch.setattr(division, "_suits_wave", lambda *_: in_wave)
    batch = batch_of([4, 0, 0, 0, 0], [2600] * 5, page_size=256)
    run(paged_fields(batch, cu_q=batch.cu_q.new_tensor([0, 4, 0, 4, 0, 4])), multiprocessors=8)
    assert batch.out.isfinite().all()


@pytest.mark.gpu
def test_a_split_whose_merging_would_cost_more_than_it_saves_is_not_made(planned):
    batch = batch_of([1, 1313, 1], [400, 1313, 700], heads=8, kv_heads=2, head_dim=256)
    names, header = run(paged_fields(batch), multiprocessors=132)
    assert "plan_units" in names and header[MERGED.value] == 0
    assert_matches(batch.out, batch.expected())


@pytest.mark.parametrize(
    ("sequences", "tokens", "hints", "suits"),
    [
        (64, 256, {}, True),
        (64, 256, {"num_splits": 1}, False),
        (4, 256, {}, False),  # the average sequence is two tiles
        (256, 4096, {}, False),  # one of them may be a long prompt
        (256, 4096, {"max_q": 16}, True),
        (8, 256, {}, True),
        (8, 256, {"keys": 2**16}, False),  # a second tile would read 128 MiB again
        (8, 256, {"keys": 2**16, "max_q": 32}, True),
        (64, 256, {"keys": 2**16}, True),
    ],
)
def test_only_batches_of_few_queries_each_go_along_decodes_line(sequences, tokens, hints, suits):
    assert suits_line(sized(sequences, tokens, **hints), Shape(rows=128, keys=64, workers=132)) == suits


@pytest.mark.parametrize(
    ("sequences", "tokens", "keys", "way"),
    [
        (1, 1000, 2**14, WHOLE),  # two full waves, though L2 cannot hold all KV heads
        (1, 1000, 2**17, PLANNED),
        (2, 470, 4096, WHOLE),
        (2, 470, 2**15, PLANNED),
        (2, 40, 2**15, WAVE),
    ],
)
def test_a_plan_is_made_only_where_splitting_can_repay_it(sequences, tokens, keys, way):
    assert divide(sized(sequences, tokens, keys), Shape(rows=128, keys=64, workers=132)).way == way.value


def test_a_plan_lists_a_decode_ahead_of_a_prompt_whose_tiles_would_end_before_it(planned):
    batch = batch_of([600, 1, 1], [600, 20, 450], heads=4, page_size=256)
    _, words = run(paged_fields(batch, num_splits=1), multiprocessors=2)
    assert words[schedule_words(3, 0) - 3 * RECORD.value :: RECORD.value][:3].tolist() == [2, 0, 1]
    assert_matches(batch.out, batch.expected())


@pytest.mark.parametrize("form", [paged_fields, packed_fields])
def test_unsplit_prompts_among_decodes_are_answered_in_full(form):
    batch = batch_of([1, 256, 0, 257, 1], [90, 256, 7, 300, 1], heads=4, kv_heads=2)
    op, args = attention(**form(batch))
    steps = prepare_prefill(op, platform_of(op.q.device)._replace(multiprocessors=10))
    assert steps.steps[-1].arguments["leads"] == 10
    steps(args)
    assert_matches(batch.out, batch.expected())


def test_the_first_units_of_an_unsplit_batch_answer_its_decodes_and_its_prompts_last_tiles(monkeypatch):
    def only_leads(kernel, grid, *args, **options):
        return Launch(kernel, (options["leads"], *grid[1:]), *args, **options)

    monkeypatch.setattr(portable, "Launch", only_leads)
    batch = batch_of([1, 513, 1], [90, 513, 40])
    op, args = attention(**paged_fields(batch))
    portable.prepare(op, platform_of(op.q.device)._replace(multiprocessors=3))(args)
    answered = [0, 513, 514]
    assert_matches(batch.out[answered], batch.expected()[answered])
    assert batch.out[1:513].isnan().all()


def test_whole_tiles_that_all_run_at_once_need_no_scratch():
    batch = batch_of([20, 9], [20, 90])
    names, words = run(paged_fields(batch))
    assert len(names) == 1 and len(words) == 4096
    assert_matches(batch.out, batch.expected())


@pytest.mark.parametrize("tokens", [1, 100, 8192, 2**20])
def test_scratch_stays_under_64_mib_whatever_the_lengths(monkeypatch, tokens):
    for module in (launches, merge, portable):
        monkeypatch.setattr(module, "Launch", lambda *args, **options: None)
    fields = paged_fields(batch_of([1], [1], heads=32, kv_heads=8, head_dim=128))
    for name in ("q", "out"):
        fields[name] = fields[name].expand(tokens, -1, -1)
    fields["table"] = fields["table"][:, :1].expand(-1, 2**20)
    for name in ("k", "v"):
        fields[name] = fields[name][:1].expand(2**20, -1, -1, -1)
    (spec,) = portable.prepare(attention(**fields)[0], H100).scratch
    assert 0 < spec.extent < 2**26
