"""Checks on the values of a cache write's slots."""

from infinishim.core.errors import InvalidCallError
from infinishim.core.views import Arguments, Runner
from infinishim.kernels.cache_write.problem import CacheWriteProblem
from infinishim.kernels.quantised import check_scales


def prepare(op: CacheWriteProblem, thorough: bool) -> Runner:
    name, capacity = op.slots.name, op.k_cache.shape[0] * op.page_size

    def check(args: Arguments) -> None:
        check_scales(args, op.k_scale, op.v_scale)
        slots = args[op.slots.position].tolist()
        if max(slots, default=-1) >= capacity:
            token = next(token for token, slot in enumerate(slots) if slot >= capacity)
            raise InvalidCallError(
                f"{name}[{token}] is {slots[token]}; needs a slot below {capacity}, or a negative one to skip"
            )
        if thorough:
            first_use: dict[int, int] = {}
            for token, slot in enumerate(slots):
                if slot >= 0 and first_use.setdefault(slot, token) != token:
                    raise InvalidCallError(
                        f"{name}[{token}] is {slot}, as is {name}[{first_use[slot]}]; needs a slot of its own"
                    )

    return check
