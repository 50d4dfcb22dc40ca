import json
import random
import re
import runpy
from pathlib import Path

import pytest
import torch

from infinishim.cache import CacheFullError, HybridCache, plan_capacity
from infinishim.canonical import flash_attn_with_kvcache, reshape_and_cache_flash
from support import DEVICE
from support.configs import PLAIN, QWEN3_NEXT_80B, SMALL_HYBRID

SETTINGS = {"memory_bytes": 2 * 2 * 5664 + 6 * 768, "state_slots": 2, "block_size": 4, "dtype": torch.float32}
"""Two slots and six blocks of `SMALL_HYBRID`."""


def cache_of(config=SMALL_HYBRID, **changes):
    return HybridCache(config, **SETTINGS | changes, device=DEVICE)


@pytest.mark.parametrize(
    ("tp_size", "conv", "ssm", "kv"), [(1, (152, 3), (6, 20, 8), (2, 4, 12)), (2, (76, 3), (3, 20, 8), (1, 4, 12))]
)
def test_planned_bytes_equal_allocated_bytes(tp_size, conv, ssm, kv):
    changes = {"dtype": torch.bfloat16, "ssm_dtype": torch.float32, "tp_size": tp_size}
    plan, cache = plan_capacity(SMALL_HYBRID, **SETTINGS | changes), cache_of(**changes)
    states, pages = [*cache.state(0), *cache.state(2)], cache.kv(1)
    assert [(x.shape, x.dtype) for x in states] == [((2, *conv), torch.bfloat16), ((2, *ssm), torch.float32)] * 2
    assert [x.shape for x in pages] == [(plan.num_blocks, *kv)] * 2
    assert sum(x.untyped_storage().nbytes() for x in states) == plan.state_bytes
    assert sum(x.untyped_storage().nbytes() for x in pages) == plan.num_blocks * plan.block_bytes
    assert 0 <= SETTINGS["memory_bytes"] - plan.total_bytes < plan.block_bytes


@pytest.mark.parametrize("latent", [False, True], ids=["plain", "latent"])
@pytest.mark.parametrize(
    ("dtype", "name"), [(torch.float16, "auto"), (torch.float8_e4m3fn, "fp8"), (torch.int8, "int8")]
)
def test_pools_and_scales_serve_the_canonical_write_and_decode(dtype, name, latent):
    config = PLAIN | ({"kv_lora_rank": 32, "qk_rope_head_dim": 16} if latent else {"head_dim": 16})
    cache = cache_of(config, dtype=dtype)
    storages = {
        pool.untyped_storage().data_ptr(): pool.untyped_storage().nbytes() for at in (0, 1) for pool in cache.kv(at)
    }
    assert sum(storages.values()) == cache.capacity.total_bytes

    k_cache, v_cache = (pool.transpose(1, 2) for pool in cache.kv(1))
    k_scale, v_scale = cache.scales(1)
    if name != "auto":
        k_scale.fill_(0.25)
        v_scale.fill_(0.5)
        assert (k_scale is v_scale) == latent
        assert cache.scales(0)[0].tolist() == [1.0] * k_cache.shape[2]
    k = torch.randint(-4, 5, (7, *k_cache.shape[2:])).to(DEVICE, torch.float16) / 2  # every cache holds these exactly
    v, q = k[..., :32] if latent else k.flip(0), torch.randn(1, 1, 4, k.shape[2]).to(k)
    cache.add("a")
    step = cache.extend({"a": 7})
    scales = torch.ones(2, 1, device=DEVICE) if name == "auto" else (k_scale, v_scale)
    reshape_and_cache_flash(k, v, step.slot_mapping, *scales, name, k_cache, v_cache)
    out = flash_attn_with_kvcache(
        q,
        k_cache,
        v_cache,
        cache_seqlens=step.seq_lens,
        block_table=step.block_tables,
        k_scale=k_scale,
        v_scale=v_scale,
    )
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.double().transpose(1, 2) for x in (q, k[None], v[None])), enable_gqa=True
    )
    torch.testing.assert_close(out.double(), expected.transpose(1, 2), atol=5e-3, rtol=5e-3)


def test_layers_of_different_sizes_get_their_own_pools():
    config = {
        "model_type": "mimo_v2_flash",
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "sliding_attention"],
    }
    cache = cache_of(config, memory_bytes=2**16)
    assert [[pool.shape[1::2] for pool in cache.kv(at)] for at in (0, 1)] == [
        [(4, 192), (4, 128)],
        [(8, 192), (8, 128)],
    ]


def test_step_describes_new_tokens_in_the_order_given():
    cache = cache_of()
    cache.add("a")
    cache.add("b")
    cache.extend({"a": 3})
    step = cache.extend({"b": 2, "a": 3})
    assert [x.tolist() for x in step] == [
        [[1, 0], [0, 2]], [2, 6], [0, 2, 5], [4, 5, 3, 8, 9], [0, 1, 3, 4, 5], [1, 0],
    ]  # fmt: skip
    assert [x.dtype for x in step] == [torch.int32] * 3 + [torch.int64] * 2 + [torch.int32]
    assert cache.extend({}).block_tables.shape == (0, 0)


def test_reused_slot_is_zeroed_and_its_neighbour_is_not():
    with torch.inference_mode():
        cache = cache_of()
    cache.add("a")
    cache.add("b")
    pools = [pool.fill_(torch.nan) for layer in (0, 2) for pool in cache.state(layer)]
    cache.release("a")
    cache.add("c")
    new, kept = cache.extend({"c": 1, "b": 1}).state_indices.tolist()
    assert all((pool[new] == 0).all() and pool[kept].isnan().all() for pool in pools)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda cache: cache.add("c"), CacheFullError, "all 2 are taken"),
        (lambda cache: cache.extend({"a": 4, "b": 17}), CacheFullError, "need 6 blocks, and 5 of 6 are free"),
        (lambda cache: cache.extend({"a": 4, "nobody": 1}), ValueError, "'nobody', which is unknown"),
        (lambda cache: cache.extend({"a": 4, "b": -1}), ValueError, r"tokens\['b'\] is -1"),
        (lambda cache: cache.extend({"a": torch.tensor([1, 2])}), ValueError, "needs a whole number"),
        (lambda cache: cache.extend(["a"]), ValueError, "needs a mapping"),
        (lambda cache: cache.add("a"), ValueError, "already holds"),
        (lambda cache: cache.release("gone"), ValueError, "already released"),
        (lambda cache: cache.kv(0), ValueError, r"linear attention; needs state\(0\)"),
        (lambda cache: cache.state(1), ValueError, r"full attention; needs kv\(1\)"),
        (lambda cache: cache.state(3), ValueError, "needs 0 to 2"),
    ],
)
def test_failed_call_changes_nothing_and_the_next_succeeds(misuse, error, message):
    cache = cache_of()
    cache.add("gone")
    cache.release("gone")
    cache.add("a")
    cache.add("b")
    cache.extend({"a": 2})
    with pytest.raises(error, match=message):
        misuse(cache)
    assert (cache.free_blocks, cache.free_slots, cache.length("a"), cache.length("b")) == (5, 0, 2, 0)
    assert cache.extend({"a": 2, "b": 20}).seq_lens.tolist() == [4, 20]


def test_plain_model_needs_no_slots():
    cache = cache_of(PLAIN, state_slots=0)
    for request in range(3):
        cache.add(request)
    assert cache.extend({0: 1, 2: 5}).state_indices.tolist() == [-1, -1]
    cache.release(2)
    assert (cache.free_slots, cache.free_blocks) == (0, cache.capacity.num_blocks - 1)


def test_model_of_only_linear_layers_needs_no_blocks():
    cache = cache_of(SMALL_HYBRID | {"layer_types": ["linear_attention"] * 3}, state_slots=1)
    cache.add("a")
    assert cache.extend({"a": 1000}).block_tables.shape == (1, 0)
    assert cache.capacity.max_requests(10**6) == 1


def test_random_traffic_never_shares_or_loses_a_place():
    draws, cache, places = random.Random(0), cache_of(), {}
    for _ in range(400):
        request = draws.randrange(4)
        try:
            if request not in places:
                cache.add(request)
                places[request] = []
            elif draws.random() < 0.2:
                cache.release(request)
                del places[request]
            else:
                step = cache.extend({request: draws.randint(1, 7)})
                places[request] += step.slot_mapping.tolist()
                listed = [4 * block + at for block in step.block_tables[0].tolist() for at in range(4)]
                assert listed[: cache.length(request)] == places[request]
        except CacheFullError:
            pass
        blocks = [block for held in places.values() for block in {place // 4 for place in held}]
        assert len(set(blocks)) == len(blocks) == 6 - cache.free_blocks
        assert cache.free_slots == 2 - len(places)


def test_qwen3_next_example_matches_transformers():
    pytest.importorskip("transformers")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "qwen3_next.py"))
    assert example["largest_error"](DEVICE) < 1e-3


def test_the_examples_of_the_docs_run_in_order(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "hybrid.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps(QWEN3_NEXT_80B))
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example.replace('"cuda"', '"meta"'), names)
    assert (names["k_cache"].shape[1:], names["k_scale"].shape) == ((2, 256, 256), (2,))
