"""The cache write a token at a time, to verify the real implementations against."""

import torch
from torch import Tensor

from infinishim.core.views import Arguments, Runner, viewer
from infinishim.kernels.cache_write.problem import CacheWriteProblem


def stored(values: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """What a cache holds for `values`, (..., kv_heads, size)."""
    if scale is None:
        return values
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    values = torch.clip(values.to(torch.float32) / scale.unsqueeze(1), limits.min, limits.max)
    return (values if dtype.is_floating_point else torch.where(values.isnan(), 0, values.round())).to(dtype)


def prepare(op: CacheWriteProblem) -> Runner:
    def run(args: Arguments) -> None:
        k, v, slots, k_cache, v_cache = viewer(op.k, op.v, op.slots, op.k_cache, op.v_cache)(args)
        k_scale, v_scale = viewer(op.k_scale, op.v_scale)(args)
        k, v = stored(k, k_scale, k_cache.dtype).clone(), stored(v, v_scale, v_cache.dtype).clone()
        for token, slot in enumerate(slots.tolist()):
            page, offset = divmod(slot, op.page_size)
            if 0 <= page < len(k_cache):
                k_cache[page, offset] = k[token]
                v_cache[page, offset] = v[token]

    return run
