"""The cache write a token at a time, to verify the real implementations against."""

from infinishim.core.views import Arguments, Runner, viewer
from infinishim.kernels.cache_write.problem import CacheWriteProblem


def prepare(op: CacheWriteProblem) -> Runner:
    def run(args: Arguments) -> None:
        k, v, slots, k_cache, v_cache = viewer(op.k, op.v, op.slots, op.k_cache, op.v_cache)(args)
        for token, slot in enumerate(slots.tolist()):
            page, offset = divmod(slot, op.page_size)
            if 0 <= page < len(k_cache):
                k_cache[page, offset] = k[token]
                v_cache[page, offset] = v[token]

    return run
