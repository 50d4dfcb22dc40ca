import pytest
import torch

from infinishim.canonical import flash_attn_varlen_func, flash_attn_with_kvcache
from infinishim.compat.infini import ops
from infinishim.routing import InvalidCallError, policy
from support import DEVICE
from support.paged import Batch
from support.reference import assert_matches
from support.routes import decode_call, indices, prefill_call, run


@pytest.mark.parametrize(("device", "check"), [("cpu", False), (DEVICE, True)])
@pytest.mark.parametrize(
    ("name", "where", "value", "message"),
    [
        ("table", (1, 1), 99, r"sequence 1: block_tables\[1, 1\] is 99; needs one of the 5 pages"),
        ("table", (0, 0), -1, r"sequence 0: block_tables\[0, 0\] is -1"),
        ("lens", 1, 49, "sequence 1: the length in seq_lens is 49; needs 0 to 48"),
        ("lens", 0, -2, "sequence 0: the length in seq_lens is -2"),
        ("cu_q", 2, 1, r"sequence 1: cum_seq_lens_q\[2\] is 1; needs at least the 2 before it"),
        ("cu_q", 2, 6, r"sequence 1: cum_seq_lens_q\[2\] is 6; needs at most the 5 rows of q"),
    ],
)
def test_bad_value_names_its_sequence_and_the_next_call_succeeds(name, where, value, message, device, check):
    batch = Batch([2, 3], [9, 20], device=device)
    good = getattr(batch, name).clone()
    getattr(batch, name)[where] = value
    with policy(check=check):
        with pytest.raises(InvalidCallError, match=message):
            run(*prefill_call(batch))
        assert batch.out.isnan().all()
        setattr(batch, name, good)
        assert_matches(run(*prefill_call(batch)), batch.expected())


def test_checked_decode_rejects_the_overlong_length_that_its_contract_tolerates():
    batch = Batch([1], [16], device=DEVICE)
    batch.table, batch.lens = batch.table[:, :1], indices(17)
    with policy(check=True), pytest.raises(InvalidCallError, match="is 17; needs 0 to 16"):
        run(*decode_call(batch))


@pytest.mark.parametrize(
    ("slots", "message"),
    [((3, 48), r"slot_mapping\[1\] is 48; needs a slot below 48"), ((3, 3), r"slot_mapping\[1\] is 3, as is .*\[0\]")],
)
def test_bad_slot_writes_nothing(slots, message):
    batch = Batch([1], [2], unused=0, device=DEVICE)
    before = batch.k_cache.clone()
    args = batch.keys[0], batch.values[0], indices(*slots, dtype=torch.int64), batch.k_cache, batch.v_cache
    with policy(check=True):
        with pytest.raises(InvalidCallError, match=message):
            ops.paged_caching_infinilm(*args)
        ops.paged_caching_infinilm(*args[:2], indices(-1, -1, dtype=torch.int64), *args[3:])
    assert torch.equal(batch.k_cache, before)


def test_bound_that_is_too_small_is_caught():
    batch = Batch([4], [9])
    with (
        policy(check=True),
        pytest.raises(InvalidCallError, match="max_seqlen_q is 3; needs at least this sequence's 4"),
    ):
        flash_attn_varlen_func(batch.q, batch.keys[0], batch.values[0], batch.cu_q, batch.cu_k, 3, 9)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("cache_seqlens", 10, "needs 0 to 9, .* beside 1 new keys"), ("cache_batch_idx", 2, "needs 0 to 1, a row of")],
)
def test_append_outside_the_cache_is_caught_on_cpu(name, value, message):
    cache, new = torch.zeros(2, 10, 1, 8), torch.ones(1, 1, 1, 8)
    options = {"cache_seqlens": 0, name: torch.tensor([value], dtype=torch.int32)}
    with pytest.raises(InvalidCallError, match=message):
        flash_attn_with_kvcache(new, cache, cache, new, new, **options)
    assert not cache.any()


@pytest.mark.parametrize(("name", "shape"), [("block_table", (2, 1)), ("cache_batch_idx", (2,))])
def test_two_sequences_appending_to_one_slot_write_nothing(name, shape):
    cache, new = torch.zeros(2, 16, 1, 16, device=DEVICE), torch.ones(2, 2, 1, 16, device=DEVICE)
    args, shared = (new, cache, cache.clone(), new, new), {name: indices(1, 1).view(shape)}
    with policy(check=True):
        with pytest.raises(InvalidCallError, match=r"sequence 1: .* k_cache\[1, 4\], as does one of sequence 0"):
            flash_attn_with_kvcache(*args, cache_seqlens=indices(3, 4), **shared)
        assert not cache.any()
        flash_attn_with_kvcache(*args, cache_seqlens=indices(3, 5), **shared)
    assert cache[1, :, 0, 0].nonzero().flatten().tolist() == [3, 4, 5, 6]
