"""The cases. Most share heads, dtype and head size, so that a provider that compiles has few variants to build."""

from functools import partial

import torch

from infinishim.canonical.conformance.inputs import AttentionCase, CacheWriteCase, Case

_decode = AttentionCase
_prefill = partial(AttentionCase, queries=(130, 2, 40), keys=(130, 5, 300))

CASES: tuple[Case, ...] = (
    _decode("decode"),
    _decode("decode, bfloat16, head size 128", torch.bfloat16, 128),
    _decode("decode, float32", torch.float32),
    _decode("decode, pages of 16", page_sizes=(16,)),
    _decode("decode, head-major cache", cache="head-major"),
    _decode("decode, strided q and out", fused=True),
    _decode("decode, shared first page", cache="shared", keys=(257, 300, 290, 512)),
    _decode("decode, NaN in unused slots", nan=True),
    _decode("decode, an empty row", keys=(7, 3, 9, 0), replayed=True),
    _decode("decode, int64 indices", index_dtype=torch.int64),
    _decode("decode, window of 4, softcap", options={"window_left": 3, "window_right": 0, "softcap": 1.5}),
    _decode("decode, appended keys", extra="append"),
    _prefill("prefill"),
    _prefill("prefill, not causal, bfloat16, head size 128", torch.bfloat16, 128, options={}),
    _prefill("prefill, key offsets", offsets=True, replayed=True),
    _prefill("prefill, NaN in unused slots", nan=True),
    _prefill("prefill, padded q", spare_rows=1),
    _prefill("prefill, more queries than keys", keys=(100, 0, 300)),
    _prefill("prefill, one query each", queries=(1, 1), keys=(1024, 1024), offsets=True),
    _prefill("prefill, sequences without queries", queries=(0, 1, 0, 1), keys=(0, 3, 0, 5), offsets=True),
    _prefill("prefill, window of 4", options={"window_left": 3, "window_right": 0}),
    _prefill("prefill, ALiBi", extra="alibi"),
    _prefill("dense prefill", cache="packed"),
    _prefill("dense prefill, log-sum-exp", cache="packed", extra="lse"),
    CacheWriteCase("cache write"),
    CacheWriteCase("cache write, strided, skipped slots", fused=True, skipped=3),
    _decode("decode, large pool", cache="large"),
    # Last, because an offset that wraps can take the device down.
    _decode("decode, a page past 2**31 elements", cache="far", keys=(5, 9)),
)
