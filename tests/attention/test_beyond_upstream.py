"""What `infinishim.canonical` takes and upstream does not: 8-bit caches, sinks and other value sizes."""

import os
import random

import pytest
import torch

from infinishim.canonical import flash_attn_varlen_func, flash_attn_with_kvcache, reshape_and_cache_flash
from infinishim.compat.infini import ops
from infinishim.routing import InvalidCallError, VerificationError, VerificationWarning, explain, policy
from support import DEVICE, plugins
from support.paged import Batch
from support.reference import assert_matches, attend, nearest_code, rotate
from support.routes import decode_call, indices, only

FP8, INT8 = torch.float8_e4m3fn, torch.int8
NAMES = {FP8: "fp8", INT8: "int8"}
CASES = int(os.environ.get("INFINISHIM_TEST_CASES", 192)) // 4

coded = pytest.mark.parametrize("dtype", [FP8, INT8], ids=NAMES.get)


@pytest.fixture(params=["sdpa", "native"])
def provider(request):
    with only(request.param):
        yield request.param


def decode(batch, function=flash_attn_with_kvcache, **options):
    q = batch.q.unflatten(0, (len(batch.lens), -1))
    options = {"cache_seqlens": batch.lens, "block_table": batch.table, "causal": True, **options}
    return function(q, batch.k_paged, batch.v_paged, **options)


def prefill(batch, function=flash_attn_varlen_func, **options):
    bounds = max(batch.q_lens), max(batch.kv_lens)
    caches = batch.k_paged, batch.v_paged
    return function(batch.q, *caches, batch.cu_q, batch.cu_k, *bounds, causal=True, block_table=batch.table, **options)


def explained(function):
    return lambda *args, **options: explain(function, *args, **options)


# A row is one set of kernels to compile on a GPU: cache dtype, dtype, key size, value size, sinks, left window.
FAMILIES = [
    (FP8, torch.bfloat16, 128, 128, False, -1),
    (INT8, torch.float16, 64, 64, True, -1),
    (FP8, torch.float16, 40, 24, True, 9),
    (INT8, torch.bfloat16, 192, 128, False, 30),
    (INT8, torch.float32, 32, 32, False, -1),
    (None, torch.bfloat16, 64, 64, True, 15),
    (None, torch.float16, 192, 128, True, -1),
    (None, torch.bfloat16, 576, 512, False, -1),
    (FP8, torch.bfloat16, 64, 64, True, 15),
]
BATCH_INVARIANT = {4, 8}


@pytest.mark.parametrize("family", range(len(FAMILIES)))
def test_random_calls_match_float64_and_pass_verification(provider, family):
    cache_dtype, dtype, size, value_size, has_sinks, left = FAMILIES[family]
    for seed in range(family, CASES, len(FAMILIES)):
        torch.manual_seed(seed)
        rng, call = random.Random(seed), (decode, prefill)[seed // len(FAMILIES) % 2]
        longest = 3000 if DEVICE == "cuda" else 50
        kv_lens = [rng.choice([0, 1, rng.randrange(longest), rng.randrange(longest)]) for _ in range(rng.randint(1, 3))]
        q_lens = [1 if call is decode else rng.randint(1, min(length, 300) + 1) for length in kv_lens]
        batch = Batch(q_lens, kv_lens, head_dim=size, value_dim=value_size, dtype=dtype, device=DEVICE)
        scales = batch.quantise(cache_dtype, per_head=family % 2) if cache_dtype else {}
        sinks = 3 * torch.randn(4, device=DEVICE) if has_sinks else None
        flag = "return_softmax_lse" if call is decode else "return_attn_probs"
        with policy(verify=seed % 3 == 0, on_mismatch="raise", batch_invariant=family in BATCH_INVARIANT):
            out, lse, *_ = call(batch, sinks=sinks, window_size=(left, -1), **scales, **{flag: True})
        expected, expected_lse = batch.expected_with_lse(sinks=sinks, window=(left, -1))
        assert_matches(out, expected)
        lse = lse[..., 0].T if call is decode else lse
        torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("call", "queries"), [(decode, 1), (prefill, 40)])
def test_sink_counts_once_when_keys_are_split_and_one_of_minus_infinity_not_at_all(provider, call, queries):
    batch = Batch([queries], [1500], heads=2, kv_heads=1, page_size=256, device=DEVICE)
    sinks = torch.tensor([8.0, -torch.inf], device=DEVICE)
    assert_matches(call(batch, sinks=sinks), batch.expected(sinks=sinks))


@pytest.mark.parametrize(("call", "queries"), [(decode, 1), (prefill, 20)])
def test_values_may_be_a_view_of_the_keys(provider, call, queries):
    batch = Batch([queries] * 2, [70, 20], kv_heads=1, head_dim=576, value_dim=512, device=DEVICE)
    batch.v_paged, batch.values = batch.k_paged[..., :512], [keys[..., :512] for keys in batch.keys]
    assert_matches(call(batch), batch.expected())


def test_legacy_call_and_upstreams_own_name_still_lack_another_value_size():
    batch = Batch([1], [9], head_dim=192, value_dim=128, device=DEVICE)
    assert explain(*decode_call(batch)).route == "legacy"
    with pytest.raises(InvalidCallError, match="v_cache has head size 128; needs k_cache's 192"):
        decode(batch, ops.flash_attn_with_kvcache, out=batch.out[:, None])


@coded
def test_bfloat16_queries_beyond_float16s_range_meet_an_8_bit_cache(provider, dtype):
    batch = Batch([1, 1], [30, 30], dtype=torch.bfloat16, device=DEVICE)
    scales = batch.quantise(dtype)
    batch.q[0] *= 2.0**20
    batch.q[1] *= 2.0**-30
    assert_matches(decode(batch, **scales, softmax_scale=2.0**-23)[:1], batch.expected(scale=2.0**-23)[:1])
    assert_matches(decode(batch, **scales, softmax_scale=2.0**27)[1:], batch.expected(scale=2.0**27)[1:])


@coded
@pytest.mark.parametrize("heads_scaled", [1, 2])
def test_write_takes_the_nearest_code_and_saturates(provider, dtype, heads_scaled):
    ties = torch.arange(-64, 64) + 0.5
    edges = torch.tensor([1e30, -1e30, torch.inf, -torch.inf, 464, 2.0**-9, 2.0**-10, 3 * 2.0**-10]).repeat(16)
    key = torch.stack([ties, ties / 1024, edges, *(torch.randn(128) * 10.0**e for e in range(-2, 3))])
    key = key.view(8, 2, 64).to(DEVICE)
    value, scale = -key[..., :48], torch.tensor([1.0, 0.37][:heads_scaled], device=DEVICE)
    caches = [torch.zeros(3, 2, 4, size, device=DEVICE).to(dtype).transpose(1, 2) for size in (64, 48)]
    slots = indices(11, 0, 1, 2, 7, -1, 5, 4, dtype=torch.int64)
    with policy(verify=1, on_mismatch="raise"):
        reshape_and_cache_flash(key, value, slots, scale, 2 * scale, NAMES[dtype], *caches)
    for cache, source, factor in zip(caches, (key, value), (scale, 2 * scale), strict=True):
        expected = torch.zeros(12, *source.shape[1:], device=DEVICE)
        expected[slots[slots >= 0]] = nearest_code(source, factor, dtype).float()[slots >= 0]
        assert torch.equal(cache.float().flatten(0, 1), expected)


def test_nan_stays_nan_through_an_fp8_cache(provider):
    key, one = torch.full((1, 1, 16), torch.nan, device=DEVICE).half(), torch.ones(1, device=DEVICE)
    caches = torch.zeros(2, 1, 4, 1, 16, device=DEVICE).to(FP8)
    reshape_and_cache_flash(torch.ones_like(key), key, indices(0, dtype=torch.int64), one, one, "fp8", *caches)
    assert flash_attn_with_kvcache(key.nan_to_num()[None], *caches, k_scale=one, v_scale=one).isnan().all()


@coded
def test_appended_keys_are_turned_and_then_coded(provider, dtype):
    batch = Batch([2], [22], device=DEVICE)
    scales = batch.quantise(dtype)
    k, v = torch.randn(2, 1, 2, 2, 64, device=DEVICE).half()
    angles = torch.randn(64, 32, device=DEVICE)
    cos, sin = angles.cos().half(), angles.sin().half()
    with policy(verify=1, on_mismatch="raise"):
        out = decode(batch, k=k, v=v, rotary_cos=cos, rotary_sin=sin, cache_seqlens=batch.lens - 2, **scales)
    held = [cache[batch.pages[0][1], 4:6].double() for cache in (batch.k_paged, batch.v_paged)]
    assert torch.equal(held[1], nearest_code(v[0], scales["v_scale"], dtype).double())
    new_keys, new_values = (codes * scale[:, None] for codes, scale in zip(held, scales.values(), strict=True))
    torch.testing.assert_close(new_keys, rotate(k[0], cos[20:22], sin[20:22], True), rtol=0.07, atol=0.03)
    keys, values = torch.cat([batch.keys[0][:20], new_keys]), torch.cat([batch.values[0][:20], new_values])
    q = rotate(batch.q, cos[20:22], sin[20:22], True).half()
    assert_matches(out, attend(q, keys, values, scale=batch.scale)[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k_scale": None}, "k_scale is None but k_cache is int8; needs a float32 scale"),
        ({"v_scale": None}, "v_scale is None but k_cache is int8"),
        ({"k_scale": torch.ones(3)}, r"shape of k_scale is \(3,\); needs one element, or one per KV head"),
        ({"k_scale": torch.ones(1, 2)}, r"shape of k_scale is \(1, 2\); needs \(2,\)"),
        ({"v_scale": torch.ones(1).half()}, "v_scale is float16; needs float32"),
        ({"v_scale": 0.5}, "v_scale is 0.5; needs a strided tensor"),
        ({"v_scale": torch.zeros(1)}, "a value of v_scale is 0.0; needs a positive, finite number"),
        ({"sinks": torch.ones(2)}, r"sinks has shape \(2,\) for \(heads\); needs 4"),
        ({"sinks": torch.ones(4).half()}, "sinks is float16; needs float32"),
    ],
)
def test_missing_or_misshapen_scale_or_sinks_is_named(changes, message):
    batch = Batch([1], [9])
    scales = batch.quantise(INT8)
    with pytest.raises(InvalidCallError, match=message):
        decode(batch, **{**scales, **changes})


def test_scale_or_cache_dtype_that_does_not_fit_the_cache_is_named():
    batch, one = Batch([1], [9]), torch.ones(1)
    with pytest.raises(InvalidCallError, match="k_scale is given but k_cache is float16"):
        decode(batch, k_scale=one, v_scale=one)
    write = batch.keys[0], batch.values[0], torch.arange(9), one, one, "fp8", batch.k_paged, batch.v_paged
    with pytest.raises(InvalidCallError, match='key_cache is float16; needs float8_e4m3fn for "fp8"'):
        reshape_and_cache_flash(*write)
    with pytest.raises(InvalidCallError, match="kv_cache_dtype is 'fp8'; needs \"auto\""):
        ops.reshape_and_cache_flash(*write)


@pytest.mark.parametrize("target", ["fa2", "fa3", "fa4", "torch", "ascend", "infiniops"])
def test_other_providers_say_which_feature_they_lack(target):
    batch = Batch([1], [9], page_size=256)
    options = {**batch.quantise(FP8), "sinks": torch.ones(4), "target": target}
    with policy(batch_invariant=True), pytest.raises(RuntimeError) as refusal:
        decode(batch, explained(flash_attn_with_kvcache), **options)
    for feature in ("an 8-bit cache", "attention sinks", "batch_invariant=True"):
        assert f"the call uses {feature}" in str(refusal.value)


@pytest.mark.parametrize("target", ["fa2", "fa3", "fa4", "torch", "ascend", "infiniops"])
def test_refusal_of_latent_sizes_points_to_a_provider_and_not_to_legacy(target):
    batch = Batch([1], [9], page_size=256, head_dim=576, value_dim=512)
    with pytest.raises(RuntimeError, match=r"\[value-dim\].*native or sdpa") as refusal:
        decode(batch, explained(flash_attn_with_kvcache), target=target)
    assert "legacy" not in str(refusal.value)


@coded
@pytest.mark.parametrize("queries", [1, 20])
def test_append_to_an_8_bit_latent_cache_whose_values_are_its_keys(provider, dtype, queries):
    q, new = (torch.randn(1, queries, heads, 576, device=DEVICE).half() for heads in (4, 1))
    cache, scale = (20 * torch.randn(1, 9 + queries, 1, 576, device=DEVICE)).to(dtype), torch.tensor([0.05]).to(DEVICE)
    keys = torch.cat([cache[0, :9].double(), nearest_code(new[0], scale, dtype).double()]) * scale
    out = flash_attn_with_kvcache(
        q, cache, cache[..., :512], new, new[..., :512], cache_seqlens=9, causal=True, k_scale=scale, v_scale=scale
    )
    assert torch.equal(cache[0].double() * scale, keys)
    assert_matches(out, attend(q[0], keys, keys[..., :512], scale=576**-0.5)[0])


def test_verification_catches_a_provider_that_answers_a_direct_call_wrongly(fresh_router, monkeypatch):
    plugins.register(monkeypatch, "wrong", lambda op, platform: lambda args: args[op.out.position].zero_())
    batch = Batch([1], [9])
    with policy(providers=["wrong"], verify=1):
        with pytest.warns(VerificationWarning, match="on wrong differs") as caught:
            decode(batch), decode(batch)
        assert [warning.filename for warning in caught] == [__file__]
        with policy(on_mismatch="raise"), pytest.raises(VerificationError):
            decode(batch)


def step_of(batch, dtype):
    """Writes the batch's last token again, and then decodes and prefills with sinks."""
    scales, sinks = batch.quantise(dtype), torch.randn(4, device=DEVICE)
    slots = indices(batch.pages[0][1] * 16 + 3, dtype=torch.int64)

    def step(k, v):
        reshape_and_cache_flash(k, v, slots, *scales.values(), NAMES[dtype], batch.k_paged, batch.v_paged)
        return decode(batch, sinks=sinks, **scales), prefill(batch, sinks=sinks, **scales)

    def check(outs, k, v):
        for tokens, new, scale in zip((batch.keys, batch.values), (k, v), scales.values(), strict=True):
            tokens[0][-1] = nearest_code(new[0], scale, dtype).double() * scale[:, None]
        for out in outs:
            assert_matches(out, batch.expected(sinks=sinks))

    return step, check, [torch.randn(1, 2, size, device=DEVICE).half() for size in (192, 128)]


@coded
def test_every_feature_compiles_into_one_graph(dtype):
    step, check, new = step_of(Batch([20], [20], head_dim=192, value_dim=128, device=DEVICE), dtype)
    check(torch.compile(step, fullgraph=True)(*new), *new)


@pytest.mark.gpu
@coded
def test_every_feature_replays_in_a_cuda_graph(dtype):
    step, check, new = step_of(Batch([20], [20], head_dim=192, value_dim=128, device=DEVICE), dtype)
    step(*new)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = step(*new)
    for tensor in new:
        tensor.normal_()
    graph.replay()
    check(outs, *new)


@pytest.mark.parametrize("call", [decode, prefill])
def test_batch_invariant_result_has_the_same_bits_alone_and_in_any_batch(provider, call):
    large = DEVICE == "cuda"
    kv_lens = [random.Random(at).randint(300, 20_000) for at in range(64)] if large else [1300, 70, 600]
    q_lens = [1 if call is decode else (1, 37, 3, 200)[at % 4] for at in range(len(kv_lens))]
    model = {"heads": 32, "kv_heads": 8, "head_dim": 128} if large else {"heads": 2, "kv_heads": 1, "page_size": 256}
    batch = Batch(q_lens, kv_lens, device=DEVICE, **model)
    whole = vars(batch).copy()

    def rows(first, stop):
        tokens = slice(sum(q_lens[:first]), sum(q_lens[:stop]))
        batch.q, batch.q_lens, batch.kv_lens = whole["q"][tokens], q_lens[first:stop], kv_lens[first:stop]
        batch.lens, batch.table = whole["lens"][first:stop], whole["table"][first:stop, : max(batch.kv_lens) // 16 + 1]
        batch.cu_q, batch.cu_k = (whole[name][first : stop + 1] - whole[name][first] for name in ("cu_q", "cu_k"))
        return call(batch).flatten(0, -3), tokens

    with policy(batch_invariant=True):
        expected = batch.expected()
        together, _ = rows(0, len(kv_lens))
        assert_matches(together, expected)
        for first, stop in [*((at, at + 1) for at in range(len(kv_lens))), (1, len(kv_lens))]:
            out, tokens = rows(first, stop)
            assert torch.equal(out, together[tokens])


@pytest.mark.parametrize("route", ["sdpa", "native", "legacy"])
def test_write_of_views_of_another_page_copies_that_page(route):
    batch = Batch([1], [16], device=DEVICE)
    source = batch.pages[0][0]
    target = (source + 1) % 3
    slots = torch.arange(16, device=DEVICE) + 16 * target
    with only(route):
        ops.paged_caching_infinilm(batch.k_paged[source], batch.v_paged[source], slots, batch.k_cache, batch.v_cache)
    assert torch.equal(batch.k_paged[target], batch.keys[0]) and torch.equal(batch.v_paged[target], batch.values[0])
