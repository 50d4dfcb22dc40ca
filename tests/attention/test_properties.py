"""Seeded random calls. INFINISHIM_TEST_CASES sets how many; each test takes a share."""

import os
import random

import pytest
import torch

from infinishim.routing import NoProviderError, explain, policy
from support import DEVICE
from support.paged import Batch
from support.reference import assert_matches
from support.routes import decode_call, prefill_call

CASES = int(os.environ.get("INFINISHIM_TEST_CASES", 192))
SHARES = 16

# Each choice here is another kernel to compile on a GPU, so a share keeps to one row, and to one cache layout.
FAMILIES = [
    {"dtype": dtype, "head_dim": size, "value_dim": values, "heads": heads, "kv_heads": kv_heads, "alibi": alibi}
    for dtype, size, values, heads, kv_heads, alibi in [
        (torch.float16, 64, 64, 4, 2, False), (torch.bfloat16, 128, 128, 8, 2, False),
        (torch.float16, 128, 128, 3, 3, True), (torch.bfloat16, 64, 64, 7, 1, False),
        (torch.float32, 32, 32, 4, 2, True), (torch.float16, 40, 24, 6, 2, False),
        (torch.bfloat16, 64, 64, 6, 2, True), (torch.float16, 128, 128, 16, 1, False),
    ]
]  # fmt: skip


def embedded(tensor, rng, misaligned):
    """An equal tensor inside a larger buffer, with random gaps between its rows; and that buffer."""
    strides, reach = list(tensor.stride()), 1
    for axis in sorted(range(tensor.ndim), key=lambda axis: (tensor.stride(axis), -axis)):
        strides[axis] = reach
        reach = reach * max(tensor.shape[axis], 1) + rng.choice([0, 0, 16])
    start = 16 + misaligned
    buffer = torch.randn(start + reach + 16, device=tensor.device).to(tensor.dtype)
    return buffer.as_strided(tensor.shape, strides, start).copy_(tensor), buffer


def random_case(rng, share):
    call = rng.choice([decode_call, prefill_call])
    longest = 600 if DEVICE == "cuda" else 40
    kv_lens = [rng.choice([0, 1, rng.randrange(longest), rng.randrange(longest)]) for _ in range(rng.randint(1, 4))]
    q_lens = [1 if call is decode_call else rng.randint(0, length) for length in kv_lens]
    small, wide = [16, 3][share // len(FAMILIES)], [torch.int64, torch.uint32][share % 2]
    page_size, index_dtype = rng.choice([(256, torch.int32), (256, torch.int32), (small, torch.int32), (small, wide)])
    batch = Batch(
        q_lens, kv_lens, page_size=page_size, index_dtype=index_dtype, token_major=share % 3 == 0, device=DEVICE,
        unused=rng.choice([torch.nan, torch.inf, 1e4]), **FAMILIES[share % len(FAMILIES)],
    )  # fmt: skip
    buffers = {}
    for name in ("q", "k_cache", "v_cache", "out"):
        gaps = random.Random(f"{name} {share}") if "cache" in name else rng
        view, buffers[name] = embedded(getattr(batch, name), gaps, misaligned=name == "q" and share % 7 == 6)
        setattr(batch, name, view)
    orders = [None, [], ["sdpa"], ["fa2"], ["fa2", "native"], ["native", "sdpa"]]
    settings = {"providers": rng.choice(orders), "fallback": rng.random() < 0.9, "check": rng.random() < 0.2}
    return call, batch, buffers, {**settings, "verify": rng.choice([0, 0, 0, 1]), "on_mismatch": "raise"}


def bits(tensor):
    return tensor.contiguous().view(torch.uint8).clone()


@pytest.mark.parametrize("share", range(SHARES))
def test_every_route_is_right_changes_only_out_and_is_the_one_explained(share, ledger, record_property):
    served = {}
    for seed in range(share, CASES, SHARES):
        torch.manual_seed(seed)
        call, batch, buffers, settings = random_case(random.Random(seed), share)
        function, *args = call(batch)
        watched = [*buffers.values(), batch.table, batch.lens, batch.cu_q]
        before, expected = [bits(tensor) for tensor in watched], batch.expected()
        with policy(**settings):
            try:
                decision = explain(function, *args)
            except NoProviderError:
                assert not settings["fallback"]
                with pytest.raises(NoProviderError):
                    function(*args)
            else:
                function(*args)
                served[decision.provider] = served.get(decision.provider, 0) + 1
                assert_matches(batch.out, expected)
                batch.out.fill_(torch.nan)
        assert all(map(torch.equal, before, map(bits, watched))), f"seed {seed} wrote outside out"
        counted = {}
        for record in ledger():
            counted[record.decision.provider] = counted.get(record.decision.provider, 0) + record.figures.calls
        assert counted == served, f"seed {seed}"
    record_property("served", served)
