"""The cache write a token at a time, to verify the real implementations against."""

from ...core.views import Arguments, Runner, viewer
from .operation import CacheWrite


def prepare(op: CacheWrite) -> Runner:
    def run(args: Arguments) -> None:
        k, v, slots, k_cache, v_cache = viewer(op.k, op.v, op.slots, op.k_cache, op.v_cache)(args)
        for token, slot in enumerate(slots.tolist()):
            page, offset = divmod(slot, op.page_size)
            if 0 <= page < len(k_cache):
                k_cache[page, offset] = k[token]
                v_cache[page, offset] = v[token]

    return run
