"""The decode kernels against float64. Without a GPU they run under Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton")

from infinishim.core.platform import H100
from infinishim.dispatch.detect import platform_of
from infinishim.kernels.attention import decode, merge, select
from infinishim.kernels.attention.notes import NOTE
from infinishim.kernels.profiles import profile_of
from support import DEVICE
from support.paged import Batch
from support.prefill import attention, batched_fields, dense_fields, packed_fields, paged_fields
from support.reference import assert_matches, attend


def batch_of(q_lens, kv_lens, **options):
    return Batch(q_lens, kv_lens, **{"heads": 2, "kv_heads": 1, "device": DEVICE, **options})


@pytest.fixture(params=["portable", pytest.param("default", marks=pytest.mark.gpu)])
def run(request):
    """Runs a call on the portable decode kernel and, on a GPU, on the kernel that the device would get too."""

    def run(fields, queries=1, **changes):
        op, args = attention(**fields)
        platform = platform_of(op.q.device)._replace(**changes)
        (decode.prepare(op, platform, queries) if request.param == "portable" else select.prepare(op, platform))(args)

    return run


def assert_lse(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_ragged_batch_matches_and_an_empty_row_is_zeros(run, dtype):
    batch = batch_of([1] * 4, [5, 400, 0, 130], heads=4, kv_heads=2, strided=True, dtype=dtype)
    lse = torch.full((4, 4, 1), torch.nan, device=DEVICE)
    run(batched_fields(batch, lse=lse))
    expected, expected_lse = batch.expected_with_lse()
    assert_matches(batch.out, expected)
    assert_lse(lse[..., 0].T, expected_lse)
    assert not batch.out[2].any()


@pytest.mark.parametrize("multiprocessors", [2, 3, 10])
def test_any_number_of_workers_matches(run, multiprocessors):
    kv_lens = [1200] if multiprocessors == 10 else [1, 520, 0, 130, 300]
    batch = batch_of([1] * len(kv_lens), kv_lens)
    run(batched_fields(batch), multiprocessors=multiprocessors)
    assert_matches(batch.out, batch.expected())


def pieces_of(batch, multiprocessors):
    """Makes the call, and returns how many pieces the notes give the item that each worker continues."""
    op, args = attention(**batched_fields(batch))
    platform = platform_of(op.q.device)._replace(multiprocessors=multiprocessors, shared_memory=H100.shared_memory)
    steps = decode.prepare(op, platform, 1)
    scratch = torch.full(steps.scratch[0].shape, torch.nan, device=DEVICE)
    for launch in steps.steps:
        launch([*args, scratch])
    assert_matches(batch.out, batch.expected())
    return scratch.view(torch.int32)[: NOTE.value * multiprocessors : NOTE.value].tolist()


@pytest.mark.parametrize(
    ("blocks", "pieces"), [(3, [0, 3, 3, 0, 3, 3, 0]), (4, [0, 2, 0, 2]), (3, [0, 0]), (5, [0, 3, 3, 0, 0, 3, 3, 0])]
)
def test_equal_sequences_get_equally_many_whole_workers(blocks, pieces):
    assert pieces_of(batch_of([1, 1], [256 * blocks] * 2), len(pieces)) == pieces


def test_workers_that_get_only_the_steps_behind_a_tiles_keys_add_nothing(run):
    batch = batch_of([30, 1], [260, 300])
    lse = torch.full((2, 31), torch.nan, device=DEVICE)
    run(paged_fields(batch, lse=lse, max_q=2), 2, multiprocessors=20)
    expected, expected_lse = batch.expected_with_lse()
    assert_matches(batch.out, expected)
    assert_lse(lse, expected_lse)


def test_no_worker_starts_on_a_second_sequence_for_a_small_gain():
    assert pieces_of(batch_of([1, 1], [256 * 3, 256 * 5]), 2) == [0, 0]


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize(
    "pieces", [2, 3, 7, 20, *(pytest.param(many, marks=pytest.mark.gpu) for many in (50, 100, 300))]
)
def test_any_number_of_pieces_is_merged(run, queries, pieces):
    batch = batch_of([queries, 1], [64 * pieces + 200, 9], heads=3, head_dim=256, value_dim=136, page_size=64)
    lse = torch.full((3, queries + 1), torch.nan, device=DEVICE)
    run(paged_fields(batch, lse=lse), queries, multiprocessors=pieces)
    expected, expected_lse = batch.expected_with_lse()
    assert_matches(batch.out, expected)
    assert_lse(lse, expected_lse)


@pytest.mark.parametrize("page_size", [1, 24, 256])
def test_any_page_size_keeps_unused_slots_out_of_the_answer(run, page_size):
    batch = batch_of([1, 1], [5, 300], page_size=page_size, token_major=page_size > 1)
    run(batched_fields(batch))
    assert_matches(batch.out, batch.expected())


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (14, 2), (71, 1)])
def test_any_group_size_matches(run, heads, kv_heads):
    batch = batch_of([1], [260], heads=heads, kv_heads=kv_heads)
    run(batched_fields(batch))
    assert_matches(batch.out, batch.expected())


@pytest.mark.parametrize(("head_dim", "value_dim"), [(5, 3), (72, 72), (192, 128), (256, 256)])
def test_any_head_size_matches(run, head_dim, value_dim):
    batch = batch_of([1], [260], head_dim=head_dim, value_dim=value_dim)
    run(batched_fields(batch))
    assert_matches(batch.out, batch.expected())


@pytest.mark.gpu
def test_tiles_too_large_for_shared_memory_step_down(run):
    batch = batch_of([1], [300], head_dim=1024)
    run(batched_fields(batch))
    assert_matches(batch.out, batch.expected())


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.float32, marks=pytest.mark.gpu)])
def test_mla_keys_and_values_in_one_row_match(run, dtype):
    batch = batch_of([1], [250], heads=16, head_dim=576, value_dim=512, dtype=dtype)
    rows = torch.cat([batch.k_paged, batch.v_paged], dim=-1)
    run(batched_fields(batch, k=rows[..., :576], v=rows[..., 576:]))
    assert_matches(batch.out, batch.expected())


@pytest.mark.parametrize("index_dtype", [torch.int64, torch.uint32])
def test_indices_are_read_in_their_own_dtype_and_strides(run, index_dtype):
    batch = batch_of([1, 1], [20, 70], index_dtype=index_dtype)
    lens = torch.tensor([[20, 9], [70, 9]]).to(index_dtype).to(DEVICE)[:, 0]
    table = batch.table.cpu().long().T.contiguous().to(index_dtype).to(DEVICE).T
    run(paged_fields(batch, kv_lens=lens, table=table))
    assert_matches(batch.out, batch.expected())


def test_misaligned_views_with_gaps_between_elements_match(run):
    def spread(tensor):
        memory = tensor.new_full((*tensor.shape[:-1], 2 * tensor.shape[-1] + 1), torch.nan)
        return memory[..., 1::2].copy_(tensor)

    batch = batch_of([1], [260], head_dim=16)
    batch.q, batch.out = spread(batch.q), spread(batch.out)
    run(batched_fields(batch, k=spread(batch.k_paged), v=spread(batch.v_paged)))
    assert_matches(batch.out, batch.expected())


@pytest.mark.parametrize("window", [(3, 0), (200, 1), (-1, -1)])
def test_several_queries_see_their_own_windows_with_softcap_and_alibi(run, window):
    batch = batch_of([3, 3], [2, 390], alibi=True)
    lse = torch.full((2, 2, 3), torch.nan, device=DEVICE)
    run(batched_fields(batch, window_left=window[0], window_right=window[1], softcap=3.0, lse=lse), queries=3)
    expected, expected_lse = batch.expected_with_lse(causal=False, window=window, softcap=3.0)
    assert_matches(batch.out, expected)
    assert_lse(lse.transpose(0, 1).flatten(1), expected_lse)


def test_each_sequence_may_have_its_own_slopes(run):
    batch = batch_of([1, 1], [9, 30])
    slopes = torch.rand(2, 2).to(DEVICE)
    run(batched_fields(batch, alibi=slopes))
    for b in range(2):
        tensors = (batch.q[b : b + 1], batch.keys[b], batch.values[b])
        assert_matches(batch.out[b], attend(*tensors, scale=batch.scale, slopes=slopes[b])[0])


def test_piece_that_a_query_cannot_see_adds_nothing_to_it(run):
    batch = batch_of([4], [257])
    run(batched_fields(batch), queries=4)
    assert_matches(batch.out, batch.expected())


def test_dense_cache_honours_rows_and_left_padding(run):
    batch = batch_of([2, 2, 2], [300, 0, 7])
    run(dense_fields(batch, rows=[3, 0, 1], pads=[130, 4, 0]), queries=2)
    assert_matches(batch.out, batch.expected())


def test_one_length_serves_every_sequence(run):
    batch = batch_of([1, 1], [40, 40])
    run(batched_fields(batch, kv_lens=None, kv_len=40))
    assert_matches(batch.out, batch.expected())


@pytest.mark.parametrize("form", [paged_fields, packed_fields])
def test_packed_sequences_with_more_queries_than_expected_match(run, form):
    batch = batch_of([0, 3, 0, 1], [9, 300, 0, 5])
    lse = torch.full((2, 4), torch.nan, device=DEVICE)
    run(form(batch, kv_lens=None, cu_k=batch.cu_k, lse=lse), queries=2)
    expected, expected_lse = batch.expected_with_lse()
    assert_matches(batch.out, expected)
    assert_lse(lse, expected_lse)


def test_rows_past_the_last_offset_are_not_written(run):
    batch = batch_of([1, 2], [300, 5])
    run(paged_fields(batch, cu_q=batch.cu_q[:2]), queries=3)
    assert_matches(batch.out[0], batch.expected()[0])
    assert batch.out[1:].isnan().all()


def test_one_split_gives_a_sequence_the_same_bits_in_any_batch(run):
    batch = batch_of([1, 1], [390, 100])
    run(batched_fields(batch, num_splits=1))
    together = batch.out[0].clone()
    alone = {"q": batch.q[:1, None], "out": batch.out[:1, None], "table": batch.table[:1]}
    run(batched_fields(batch, **alone, kv_lens=batch.lens[:1], num_splits=1))
    assert torch.equal(batch.out[0], together)
    assert_matches(batch.out, batch.expected())


def test_iluvatar_profile_matches(run):
    batch = batch_of([1, 1], [130, 300])
    run(paged_fields(batch, kv_lens=None, cu_k=batch.cu_k), vendor="iluvatar")
    assert_matches(batch.out, batch.expected())


@pytest.mark.parametrize(("vendor", "warps", "stages"), [("nvidia", 8, 3), ("iluvatar", 4, 2)])
def test_each_vendor_gets_its_own_settings_and_a_grid_within_its_limits(monkeypatch, vendor, warps, stages):
    launches = []
    for module in (decode, merge):
        monkeypatch.setattr(module, "Launch", lambda _, grid, __, options, **___: launches.append((grid, options)))
    fields = batched_fields(batch_of([1], [5000]))
    for name in ("q", "out", "table", "kv_lens"):
        fields[name] = fields[name].expand(70_000, *fields[name].shape[1:])
    platform = H100._replace(vendor=vendor)
    decode.prepare(attention(**fields)[0], platform, 1)
    (grid, options), (merge_grid, _) = launches
    assert (options["num_warps"], options["num_stages"]) == (warps, stages)
    assert vendor == "nvidia" or "launch_pdl" not in options
    for sizes in (grid, merge_grid):
        assert all(size <= most for size, most in zip(sizes, profile_of(platform).max_grid, strict=False))


def test_wild_lengths_and_pages_count_as_the_nearest_valid_ones(run):
    batch = batch_of([1] * 4, [32, 32, 32, 32], index_dtype=torch.int64, unused=0.5)
    last = len(batch.k_paged) - 1
    batch.lens[:2] = torch.tensor([-(2**40), 2**40 + 3])
    batch.table[2, :2] = torch.tensor([2**33, -7])
    run(batched_fields(batch))
    assert not batch.out[0].any()
    for b, pages in ((1, [*batch.pages[1], 0]), (2, [last, 0]), (3, batch.pages[3])):
        keys, values = batch.k_paged[pages].flatten(0, 1), batch.v_paged[pages].flatten(0, 1)
        assert_matches(batch.out[b], attend(batch.q[b : b + 1], keys, values, scale=batch.scale)[0])


def test_wild_offsets_rows_and_padding_stay_inside_the_tensors(run):
    def wild(*values):
        return torch.tensor(values, device=DEVICE)

    batch = batch_of([1, 1, 1], [9, 9, 9])
    fenced = torch.full((5, 2, 64), 7.0, dtype=torch.float16, device=DEVICE)
    out = fenced[1:4]
    run(packed_fields(batch, out=out, cu_q=wild(-5, 1, 2**40, -9), cu_k=wild(0, 9, 2**50, -(2**50))))
    assert_matches(out[0], batch.expected()[0])
    dense = dense_fields(batch, rows=[0, 1, 2], pads=[0, 0, 0], out=out[:, None])
    run({**dense, "batch_idx": wild(-3, 1, 2**40), "leftpad": wild(-(2**40), 0, 2**40)})
    assert_matches(out[:2], batch.expected()[:2])
    assert not out[2].any()
    assert (fenced[::4] == 7).all()


def test_empty_pool_gives_zeros(run):
    batch = batch_of([1], [5])
    run(batched_fields(batch, k=batch.k_paged[:0], v=batch.v_paged[:0]))
    assert not batch.out.any()
