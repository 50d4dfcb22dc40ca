"""Routed calls copy no input, and the torch implementation's memory is bounded by a tile."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support import DEVICE
from support.paged import Batch
from support.routes import decode_call, only, prefill_call, run


class Allocations(TorchDispatchMode):
    """Records the bytes of each result that shares no memory with its operator's inputs, and what was read."""

    def __init__(self):
        super().__init__()
        self.sizes, self.sources = [0], set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        def storages(tree):
            found = (leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
            return {storage.data_ptr(): storage.nbytes() for storage in found}

        result = function(*args, **(kwargs or {}))
        inputs = storages((args, kwargs))
        if new := [size for address, size in storages(result).items() if address not in inputs]:
            self.sizes += new
            self.sources |= set() if "empty" in function.__name__ or "zeros" in function.__name__ else set(inputs)
        return result


@pytest.mark.parametrize(("call", "q_lens"), [(decode_call, [1, 1]), (prefill_call, [30, 9])])
def test_native_route_derives_no_tensor_from_q_or_the_caches(call, q_lens):
    batch = Batch(q_lens, [70, 9], strided=True, device=DEVICE)
    callers = {tensor.untyped_storage().data_ptr() for tensor in (batch.q, batch.k_cache, batch.v_cache, batch.out)}
    with only("native"), Allocations() as routed:
        run(*call(batch))
    with Allocations() as copying:
        batch.q.contiguous()
    assert not routed.sources & callers
    assert copying.sources & callers


def largest_allocation(batch, call):
    with only("sdpa"), Allocations() as seen:
        run(*call(batch))
    return max(seen.sizes)


@pytest.mark.parametrize("token_major", [False, True])
def test_sdpa_memory_does_not_grow_with_the_pool(token_major):
    batch = Batch([1], [40], token_major=token_major)
    small = largest_allocation(batch, decode_call)
    for name in ("k_cache", "v_cache"):
        cache = getattr(batch, name)
        setattr(batch, name, cache.new_empty_strided((4096, *cache.shape[1:]), cache.stride()))
    assert largest_allocation(batch, decode_call) <= small


@pytest.mark.parametrize(("call", "queries", "keys"), [(prefill_call, 1280, 1280), (decode_call, 1, 9000)])
def test_sdpa_memory_does_not_grow_with_the_length(call, queries, keys):
    options = {"heads": 1, "kv_heads": 1, "head_dim": 8, "alibi": call is prefill_call, "page_size": 256}
    short, long = Batch([queries], [keys], **options), Batch([queries * 2 - 1], [keys * 2], **options)
    bound = largest_allocation(short, call)
    assert largest_allocation(long, call) <= bound
