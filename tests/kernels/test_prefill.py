"""Each prefill kernel against float64. Without a GPU the portable one runs under Triton's interpreter."""

import pytest
import torch

from infinishim.dispatch.detect import platform_of
from infinishim.kernels.attention.prefill import portable
from support import DEVICE
from support.paged import Batch
from support.prefill import attention, dense_fields, packed_fields, paged_fields, prepare_prefill
from support.reference import assert_matches, attend

pytest.importorskip("triton")


@pytest.fixture(params=["default", pytest.param("portable", marks=pytest.mark.gpu)])
def run(request):
    """Runs a call on the kernel that the device would get and, on a GPU, on the portable one too."""
    prepare = prepare_prefill if request.param == "default" else portable.prepare

    def run(fields):
        op, args = attention(**fields)
        prepare(op, platform_of(op.q.device))(args)

    return run


def batch_of(q_lens, kv_lens, **options):
    return Batch(q_lens, kv_lens, **{"heads": 2, "kv_heads": 1, "device": DEVICE, **options})


def new_lse(*shape):
    return torch.full(shape, torch.nan, device=DEVICE)


def assert_lse(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=1e-4, atol=1e-4)


def test_ragged_batch_with_empty_and_overlong_queries_matches(run):
    batch = batch_of([70, 0, 1, 9, 3, 0], [200, 5, 64, 4, 0, 0], heads=4, kv_heads=2, strided=True)
    lse = new_lse(4, 83)
    run(paged_fields(batch, lse=lse))
    expected, expected_lse = batch.expected_with_lse()
    assert_matches(batch.out, expected)
    assert_lse(lse, expected_lse)
    assert not batch.out[71:76].any()


@pytest.mark.parametrize("page_size", [1, 16, 20, 48, 256])
def test_any_page_size_keeps_unused_slots_out_of_the_answer(run, page_size):
    batch = batch_of([5, 20], [5, 150], page_size=page_size, token_major=page_size > 20)
    run(paged_fields(batch))
    assert_matches(batch.out, batch.expected())


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (14, 2), (71, 1)])
def test_any_group_size_matches(run, heads, kv_heads):
    batch = batch_of([2, 100 // heads], [9, 70], heads=heads, kv_heads=kv_heads)
    run(paged_fields(batch))
    assert_matches(batch.out, batch.expected())


@pytest.mark.parametrize("sizes", [(5, 3), (80, 80), (100, 100), (192, 128), (256, 256), (576, 512), (1100, 600)])
def test_any_head_size_matches(run, sizes):
    batch = batch_of([6], [70], head_dim=sizes[0], value_dim=sizes[1])
    run(paged_fields(batch))
    assert_matches(batch.out, batch.expected())


@pytest.mark.parametrize(
    ("dtype", "index_dtype"), [(torch.bfloat16, torch.int64), (torch.float32, torch.uint32)], ids=str
)
def test_dtypes_and_offsets_are_read_as_they_are(run, dtype, index_dtype):
    batch = batch_of([20, 3], [130, 30], dtype=dtype, index_dtype=index_dtype)
    run(paged_fields(batch, kv_lens=None, cu_k=batch.cu_k))
    assert_matches(batch.out, batch.expected())


@pytest.mark.parametrize("window", [(-1, -1), (3, 0), (0, 0), (170, 5), (20, -1), (-1, 7), (2**40, 2**40)])
def test_window_bounds_the_keys_on_both_sides(run, window):
    batch = batch_of([40, 12], [300, 2])
    run(paged_fields(batch, window_left=window[0], window_right=window[1]))
    assert_matches(batch.out, batch.expected(causal=False, window=window))


def test_soft_cap_comes_before_alibi(run):
    batch = batch_of([40, 3], [140, 9], heads=4, kv_heads=2, alibi=True)
    lse = new_lse(4, 43)
    run(paged_fields(batch, softcap=1.5, window_right=-1, lse=lse))
    expected, expected_lse = batch.expected_with_lse(causal=False, softcap=1.5)
    assert_matches(batch.out, expected)
    assert_lse(lse, expected_lse)


@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_scale_need_not_be_positive(run, scale):
    batch = batch_of([9], [70])
    run(paged_fields(batch, scale=scale))
    assert_matches(batch.out, batch.expected(scale=scale))


def test_packed_keys_match(run):
    batch = batch_of([40, 0, 7], [75, 3, 130])
    run(packed_fields(batch))
    assert_matches(batch.out, batch.expected())


def test_cache_with_no_pages_gives_zeros(run):
    batch = batch_of([5], [20])
    run(paged_fields(batch, k=batch.k_paged[:0], v=batch.v_paged[:0]))
    assert not batch.out.any()


def test_dense_cache_honours_rows_and_left_padding(run):
    batch = batch_of([35] * 3, [150, 0, 40])
    lse = new_lse(3, 2, 35)
    run(dense_fields(batch, rows=[3, 0, 1], pads=[5, 2, 133], lse=lse))
    expected, expected_lse = batch.expected_with_lse()
    assert_matches(batch.out, expected)
    assert_lse(lse.transpose(0, 1).flatten(1), expected_lse)


def test_each_sequence_may_have_its_own_slopes(run):
    batch = batch_of([4, 4], [20, 20])
    slopes = torch.rand(2, 2, device=DEVICE)
    run(dense_fields(batch, [0, 1], [0, 0], alibi=slopes, batch_idx=None, leftpad=None, kv_lens=None, kv_len=20))
    for b in range(2):
        assert_matches(batch.out[4 * b : 4 * b + 4], batch.expected(slopes=slopes[b])[4 * b : 4 * b + 4])


def test_appended_keys_count_as_keys(run):
    batch = batch_of([4, 4], [20, 9])
    fields = dense_fields(batch, [0, 1], [0, 0])
    new = torch.empty_like(fields["k"][:2, :4])
    run({**fields, "kv_lens": batch.lens - 4, "k_new": new, "v_new": new})
    assert_matches(batch.out, batch.expected())


def test_every_tensor_may_be_strided_and_misaligned(run):
    def spread(tensor):
        wide = tensor.new_zeros((*tensor.shape[:-1], 2 * tensor.shape[-1] + 1))
        return wide[..., 1::2].copy_(tensor)

    batch = batch_of([9, 5], [70, 5], alibi=True)
    fields = paged_fields(batch, lse=new_lse(2, 14))
    fields = {name: spread(value) if torch.is_tensor(value) else value for name, value in fields.items()}
    run(fields)
    expected, expected_lse = batch.expected_with_lse()
    assert_matches(fields["out"], expected)
    assert_lse(fields["lse"], expected_lse)


def test_rows_outside_the_offsets_are_not_written(run):
    batch = batch_of([70, 6, 70], [70, 30, 70])
    run(paged_fields(batch, cu_q=batch.cu_q[1:3], kv_lens=batch.lens[1:2], table=batch.table[1:2]))
    assert_matches(batch.out[70:76], batch.expected()[70:76])
    assert batch.out[:70].isnan().all() and batch.out[76:].isnan().all()


def test_tiles_find_their_sequence_in_a_batch_wider_than_one_search_step(run):
    q_lens = [0] * 35
    q_lens[0], q_lens[17], q_lens[18], q_lens[34] = 1, 40, 2, 3
    batch = batch_of(q_lens, [length + 3 for length in q_lens])
    run(paged_fields(batch))
    assert_matches(batch.out, batch.expected())


def test_heads_taken_a_few_at_a_time_all_get_answered(run, monkeypatch):
    monkeypatch.setattr("infinishim.kernels.attention.prefill.division._CACHED_BYTES", 2 * 70 * 256)
    batch = batch_of([70], [70], heads=6, kv_heads=3)
    run(paged_fields(batch, batch_invariant=True))  # which is always planned
    assert_matches(batch.out, batch.expected())


def test_wild_pages_and_lengths_are_clamped(run):
    batch = batch_of([3, 3], [32, 32], index_dtype=torch.int64, unused=0.5)
    table = torch.tensor([[-(2**62), 2**40], [1, 2]], device=DEVICE)
    run(paged_fields(batch, table=table, kv_lens=torch.tensor([2**33 + 1, -7], device=DEVICE)))
    keys, values = (cache[[0, -1]].flatten(0, 1) for cache in (batch.k_paged, batch.v_paged))
    assert_matches(batch.out[:3], attend(batch.q[:3], keys, values, scale=batch.scale)[0])
    assert not batch.out[3:].any()


@pytest.mark.parametrize("form", ["paged", "packed", "dense"])
def test_wild_indices_touch_nothing_outside_the_tensors(run, form):
    """Every tensor lies between guards of NaN, so a stray read spoils the answer and a stray write shows."""
    batch = batch_of([10] * 3, [40, 17, 30], index_dtype=torch.int64)
    forms = {
        "paged": paged_fields,
        "packed": packed_fields,
        "dense": lambda b: dense_fields(b, [2, 0, 1], [1] * 3),
    }
    fields, guarded = forms[form](batch), {}
    for name in ("q", "k", "v", "out"):
        guarded[name] = torch.cat([torch.full_like(fields[name], torch.nan)] * 3)
        fields[name] = guarded[name].chunk(3)[1].copy_(fields[name].nan_to_num())
    wild = torch.tensor([-(2**63), -(2**31), -1, 0, 1, 7, 29, 45, 2**31 - 1, 2**31, 2**32 + 3, 2**63 - 1])
    for _ in range(40 if DEVICE == "cuda" else 4):
        for name in ("table", "kv_lens", "cu_q", "cu_k", "batch_idx", "leftpad"):
            if fields.get(name) is not None:
                fields[name] = wild[torch.randint(len(wild), fields[name].shape)].to(DEVICE)
        run(fields)
        before, inside, behind = guarded["out"].chunk(3)
        assert inside.isfinite().all() and before.isnan().all() and behind.isnan().all()


@pytest.mark.parametrize("sizes", [(64, 64), (192, 128)])
def test_smallest_tiling_matches(sizes):
    batch = batch_of([10], [40], head_dim=sizes[0], value_dim=sizes[1])
    op, args = attention(**paged_fields(batch))
    platform = platform_of(op.q.device)
    *_, smallest = portable.tilings(op, platform._replace(device_type="cuda"))
    portable.build(op, platform, smallest)(args)
    assert_matches(batch.out, batch.expected())
