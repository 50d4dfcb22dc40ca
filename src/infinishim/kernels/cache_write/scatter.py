"""The cache write in plain torch."""

from infinishim.core.views import Arguments, Runner, viewer
from infinishim.kernels.cache_write.problem import CacheWriteProblem


def prepare(op: CacheWriteProblem) -> Runner:
    tensors = viewer(op.k, op.v, op.slots, op.k_cache, op.v_cache)
    pages, page_size = op.k_cache.shape[:2]

    def run(args: Arguments) -> None:
        k, v, slots, k_cache, v_cache = tensors(args)
        slots = slots.long()
        inside = (slots >= 0) & (slots < pages * page_size)
        if not inside.all():
            k, v, slots = k[inside], v[inside], slots[inside]
        where = slots // page_size, slots % page_size
        k_cache[where] = k
        v_cache[where] = v

    return run
