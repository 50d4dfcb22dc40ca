"""The Triton cache write against plain indexing."""

import pytest
import torch

pytest.importorskip("triton")

from infinishim.dispatch.arguments import describe
from infinishim.dispatch.detect import platform_of
from infinishim.kernels.cache_write import CacheWrite
from support import DEVICE


def prepare(tensors, **platform):
    op = CacheWrite(*(describe("tensor", at, tensor) for at, tensor in enumerate(tensors)))
    return op.prepare_triton(platform_of(op.k.device)._replace(**platform))


def tensors_for(slots, heads=3, sizes=(24, 24), page=5, dtype=torch.float16, slot_dtype=torch.int64, step=1):
    """Sources that are slices of one projection, and head-major caches of 4 pages."""
    fused = torch.randn(len(slots), heads, sum(sizes) * step).to(DEVICE, dtype)[..., step - 1 :: step]
    pools = [torch.randn(4, heads, page, size * step).to(DEVICE, dtype) for size in sizes]
    caches = [pool[..., step - 1 :: step].transpose(1, 2) for pool in pools]
    return [*fused.split(sizes, dim=-1), torch.tensor(slots).to(slot_dtype).to(DEVICE), *caches]


def check(tensors, slots, **platform):
    sources, caches = tensors[:2], tensors[3:]
    expected, page = [cache.clone() for cache in caches], caches[0].shape[1]
    for source, cache in zip(sources, expected, strict=True):
        for token, slot in enumerate(slots):
            if 0 <= slot < 4 * page:
                cache[slot // page, slot % page] = source[token]
    prepare(tensors, **platform)(tensors)
    assert all(map(torch.equal, caches, expected))


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"dtype": torch.bfloat16, "slot_dtype": torch.uint32, "heads": 20, "sizes": (128, 128)},
        {"dtype": torch.float32, "slot_dtype": torch.int32, "heads": 1, "sizes": (576, 512)},
        {"sizes": (3, 7), "step": 2},
    ],
)
def test_tokens_land_in_their_slots_exactly(layout):
    check(tensors_for([19, 0, 7], **layout), [19, 0, 7])


def test_wild_slots_are_skipped():
    slots = [-1, 20, 3, 2**32 + 1, -(2**62)]
    check(tensors_for(slots), slots)


@pytest.mark.parametrize(("vendor", "warps", "threads"), [("nvidia", 8, 256), ("iluvatar", 2, 128)])
def test_only_iluvatar_is_held_to_128_threads(vendor, warps, threads):
    tensors = tensors_for([4], heads=32, sizes=(128, 128))
    launch = prepare(tensors, vendor=vendor)
    assert launch.options["num_warps"] == warps
    assert launch.arguments["BLOCK_HEADS"] * 128 == threads * 8
    check(tensors, [4], vendor=vendor)


@pytest.mark.gpu
def test_slot_past_2_to_the_31_elements_is_reached():
    cache = torch.empty(131074, 16, 8, 128, dtype=torch.float16, device=DEVICE)
    k, v = torch.randn(2, 1, 8, 64).to(DEVICE, torch.float16)
    tensors = [k, v, torch.tensor([131073 * 16 + 5], dtype=torch.int32, device=DEVICE), *cache.split(64, -1)]
    prepare(tensors)(tensors)
    assert torch.equal(cache[131073, 5], torch.cat([k[0], v[0]], dim=-1))
