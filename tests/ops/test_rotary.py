import pytest
import torch

from infinishim.compat.infini import ops
from infinishim.routing import InvalidCallError, explain, policy
from infinishim.routing.operators.rotary import CORE_ROPE, ROTARY_EMBEDDING
from support import DEVICE
from support.operators import assert_near, blank, ints, randn, spread
from support.reference import rotate

TOLERANCES = {torch.float64: (1e-12,), torch.float32: (1e-5,), torch.float16: (1e-3,), torch.bfloat16: (2e-2, 1e-2)}


def turned(x, positions, cos, sin, interleaved):
    rows = positions.long().expand(x.shape[:-2]).flatten()
    return rotate(x.flatten(0, -3), cos[rows], sin[rows], interleaved).view(x.shape)


def test_legacy_is_neox_means_the_opposite_of_the_canonical_flag(either_kernel):
    x, position = ints([[[1, 2, 3, 4]]], torch.float32), ints([0])
    cos, sin = ints([[0, 0]], torch.float32), ints([[1, 1]], torch.float32)
    for legacy_flag, quarter_turn in ((True, [-2, 1, -4, 3]), (False, [-3, -4, 1, 2])):
        out, query = torch.empty_like(x), x.clone()
        ops.rotary_embedding_infinilm(x, position, sin, cos, legacy_flag, out)
        ops.rotary_embedding(position, query, None, torch.cat([cos, sin], 1), 4, not legacy_flag)
        assert out.flatten().tolist() == query.flatten().tolist() == quarter_turn


@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize(
    ("shape", "positions", "dtype", "table_dtype", "index_dtype"),
    [
        ((3, 5, 12), [4, 0, 2], torch.float32, torch.float16, torch.int32),
        ((2, 9, 128), [[1, 3]], torch.float16, torch.float32, torch.int64),
        ((2, 3, 2, 64), [2, 4, 1], torch.bfloat16, torch.bfloat16, torch.uint8),
        ((2, 2, 1, 2), [[0, 1], [4, 3]], torch.float64, torch.float64, torch.uint32),
    ],
)
def test_legacy_rotary_takes_any_layout_and_works_in_place(
    either_kernel, shape, positions, dtype, table_dtype, index_dtype, is_neox
):
    x, positions = randn(*shape, dtype=dtype), ints(positions, index_dtype)
    sin, cos = randn(2, 5, shape[-1] // 2, dtype=table_dtype)
    expected = turned(x, positions.squeeze(0), cos, sin, is_neox)
    out = spread(torch.zeros_like(x))
    ops.rotary_embedding_infinilm(spread(x), spread(positions), spread(sin), cos, is_neox, out)
    ops.rotary_embedding_infinilm(x, positions, sin, cos, is_neox, x)
    assert_near(out, expected, *TOLERANCES[dtype])
    assert_near(x, expected, *TOLERANCES[dtype])


@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize(
    ("lead", "flat", "width", "offset", "inverse", "dtype"),
    [
        ((3,), True, 128, 0, False, torch.float16),
        ((2, 2), False, 12, 3, True, torch.float32),
        ((1, 2), True, 64, 64, False, torch.bfloat16),
    ],
)
def test_canonical_rotary_changes_only_the_named_dims_of_a_fused_projection(
    either_kernel, lead, flat, width, offset, inverse, dtype, is_neox
):
    fused, table = randn(*lead, 10 + 2 + 2, 128, dtype=dtype), randn(6, width, dtype=dtype)
    positions = torch.randint(6, lead).to(DEVICE)
    cos, sin = table.chunk(2, 1)
    expected, part = fused.double(), (..., slice(12), slice(offset, offset + width))
    expected[part] = turned(fused[part], positions, cos, -sin if inverse else sin, not is_neox)
    query, key = (heads.flatten(-2) if flat else heads for heads in fused.split([10, 2, 2], -2)[:2])
    ops.rotary_embedding(positions, query, key, table, 128, is_neox, offset, inverse)
    assert_near(fused, expected, *TOLERANCES[dtype])
    expected[part] = fused[part].double()
    assert torch.equal(fused.double(), expected)


def test_canonical_rotary_needs_no_key_and_no_tokens(either_kernel):
    query, table, positions = randn(2, 3, 8), randn(4, 8), ints([3, 1])
    expected = turned(query, positions, *table.chunk(2, 1), False)
    ops.rotary_embedding(positions[:0], query[:0], None, table, 8, True)
    ops.rotary_embedding(positions, query, cos_sin_cache=table, head_size=8, is_neox=True)
    assert_near(query, expected, 1e-5)


@pytest.mark.parametrize("position", [-1, 4])
def test_position_outside_the_tables_is_named_before_anything_is_written(position):
    out = blank(2, 2, 1, 4)
    with policy(check=True), pytest.raises(InvalidCallError, match=rf"pos_ids\[1, 0\] is {position}; needs 0 to 3"):
        ops.rotary_embedding_infinilm(randn(2, 2, 1, 4), ints([[0, 3], [position, 1]]), *randn(2, 4, 2), True, out)
    assert out.equal(blank(2, 2, 1, 4))


@pytest.mark.parametrize("prepare", ["prepare_torch", "prepare_triton"])
def test_unchecked_wild_positions_take_the_nearest_row(prepare):
    query, table = randn(4, 2, 8), randn(5, 8)
    expected = turned(query, ints([0, 4, 4, 0]), *table.chunk(2, 1), False)
    args = ints([-1, 5, 2**63 - 1, -(2**63)]), query, None, table, 8, True, 0, False
    call, operation = ROTARY_EMBEDDING.operator.describe(args)
    getattr(operation, prepare)(call.platform)(args)
    assert_near(query, expected, 1e-5)


def test_legacy_rotary_lists_every_obstacle_to_its_replacement():
    x = randn(2, 3, 1, 4)
    decision = explain(ops.rotary_embedding_infinilm, x, ints([0, 1, 2], torch.int32), *randn(2, 3, 2), True, spread(x))
    assert [reason.code for reason in decision.reasons] == [
        "rotary-tables", "index-dtype", "shared-positions", "in-place",
    ]  # fmt: skip


def test_infinicore_rope_names_its_own_argument():
    with pytest.raises(InvalidCallError, match="head size of x is 6; needs twice the tables' 2 columns"):
        CORE_ROPE.call((randn(1, 1, 6), ints([0]), *randn(2, 3, 2), True, blank(1, 1, 6)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head_size": 5}, "shape of query"),
        ({"head_size": 2}, "shape of cos_sin_cache"),
        ({"rope_dim_offset": 5}, "rope_dim_offset is 5; needs 0 to 4"),
    ],
)
def test_rotation_that_does_not_fit_the_head_is_refused(change, message):
    with pytest.raises(InvalidCallError, match=message):
        ops.rotary_embedding(ints([0]), randn(1, 16), None, randn(2, 4), **{"head_size": 8, "is_neox": True, **change})


def test_in_place_rotation_of_fused_slices_compiles():
    def step(fused, positions, table):
        ops.rotary_embedding(positions, fused[:, :2], fused[:, 2:3], table, 8, True)
        ops.rotary_embedding_infinilm(fused[:, 3:], positions, table[:, 4:], table[:, :4], False, fused[:, 3:])

    fused, positions, table = randn(5, 4, 8), ints([0, 5, 2, 2, 1]), randn(6, 8)
    expected = turned(fused, positions, *table.chunk(2, 1), False)
    torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")(fused, positions, table)
    assert_near(fused, expected, 1e-5)
