"""The cache write in plain torch."""

from torch import Tensor

from infinishim.core.views import Arguments, Runner, viewer
from infinishim.kernels.cache_write.problem import CacheWriteProblem
from infinishim.kernels.quantised import encoded


def _apart(source: Tensor, *caches: Tensor) -> Tensor:
    """`source`, or a copy if it may be a view of a cache, which torch refuses to scatter into it."""
    memory = source.untyped_storage().data_ptr()
    return source.clone() if any(cache.untyped_storage().data_ptr() == memory for cache in caches) else source


def prepare(op: CacheWriteProblem) -> Runner:
    tensors = viewer(op.k, op.v, op.slots, op.k_cache, op.v_cache, op.k_scale, op.v_scale)
    pages, page_size = op.k_cache.shape[:2]

    def run(args: Arguments) -> None:
        k, v, slots, k_cache, v_cache, k_scale, v_scale = tensors(args)
        slots = slots.long()
        inside = (slots >= 0) & (slots < pages * page_size)
        if not inside.all():
            k, v, slots = k[inside], v[inside], slots[inside]
        k, v = encoded(k, k_scale, k_cache.dtype), encoded(v, v_scale, v_cache.dtype)
        k, v = _apart(k, k_cache, v_cache), _apart(v, k_cache, v_cache)
        where = slots // page_size, slots % page_size
        k_cache[where] = k
        v_cache[where] = v

    return run
