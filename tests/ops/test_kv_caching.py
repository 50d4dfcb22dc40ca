import pytest
import torch

from infinishim.compat.infini import ops
from infinishim.dispatch.comparing.compact_copy import CompactCopy
from infinishim.kernels.kv_caching import DenseWrite
from infinishim.routing import InvalidCallError, VerificationError, policy
from infinishim.routing.operators.attention import KV_CACHING
from support.operators import EXAMPLES, blank, ints, randn, spread


def appended(cache, new, starts):
    cache = cache.clone()
    for seq, start in enumerate(starts):
        for token in range(new.shape[2]):
            if 0 <= start + token < cache.shape[2]:
                cache[seq, :, start + token] = new[seq, :, token]
    return cache


@pytest.mark.parametrize(
    ("heads", "tokens", "sizes", "dtype", "index_dtype", "layout"),
    [
        (20, 1, (128, 128), torch.bfloat16, torch.int64, torch.clone),
        (3, 2, (5, 5), torch.float16, torch.int32, spread),
        (1, 3, (24, 16), torch.float32, torch.uint32, torch.clone),
    ],
)
def test_tokens_land_after_each_sequences_past(either_kernel, heads, tokens, sizes, dtype, index_dtype, layout):
    starts = [0, 6 - tokens, 2]
    new = [layout(randn(3, heads, tokens, size, dtype=dtype)) for size in sizes]
    caches = [layout(randn(3, heads, 6, size, dtype=dtype)) for size in sizes]
    expected = [appended(cache, part, starts) for cache, part in zip(caches, new, strict=True)]
    with policy(verify=1, on_mismatch="raise"):
        ops.kv_caching_infinilm(*new, layout(ints(starts, index_dtype)), *caches)
    assert all(map(torch.equal, caches, expected))


@pytest.mark.parametrize("start", [-1, 5])
def test_overflow_is_named_before_anything_is_written(start):
    caches = blank(2, 2, 1, 6, 4)
    message = rf"past_kv_lengths\[1\] is {start}; needs 0 to 4"
    with policy(check=True), pytest.raises(InvalidCallError, match=message):
        ops.kv_caching_infinilm(*randn(2, 2, 1, 2, 4), ints([0, start]), *caches)
    assert caches.equal(blank(2, 2, 1, 6, 4))


@pytest.mark.parametrize("prepare", ["prepare_torch", "prepare_triton"])
def test_unchecked_wild_lengths_write_only_the_tokens_that_fit(prepare):
    starts = [-1, 3, 4, 2**63 - 1, -(2**63), 2**32]
    new, memory = randn(2, 6, 2, 2, 8), blank(2, 6, 2, 12, 8)
    expected, caches = memory.clone(), memory[..., 4:8, :]
    expected[..., 4:8, :] = torch.stack([appended(caches[side], new[side], starts) for side in (0, 1)])
    args = (*new, ints(starts), *caches)
    call, operation = KV_CACHING.operator.describe(args)
    getattr(operation, prepare)(call.platform)(args)
    assert memory.equal(expected)


def test_verification_copies_only_the_touched_tokens():
    args = EXAMPLES["kv_caching_infinilm"](3).args
    copies = CompactCopy(KV_CACHING.operator.describe(args)[1], args).copy_of(args)
    assert copies[3].shape == copies[4].shape == args[0].shape


@pytest.mark.parametrize("either_kernel", ["triton"], indirect=True)
def test_verification_catches_a_kernel_that_writes_one_token_late(either_kernel, monkeypatch):
    def one_late(self, platform):
        return lambda args: self.prepare_torch(platform)((*args[:2], args[2] + 1, *args[3:]))

    monkeypatch.setattr(DenseWrite, "prepare_triton", one_late)
    with policy(verify=1, on_mismatch="raise"), pytest.raises(VerificationError):
        ops.kv_caching_infinilm(*EXAMPLES["kv_caching_infinilm"](3).args)
