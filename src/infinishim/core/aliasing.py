"""Whether two strided views share memory. Needs no torch."""

import functools

from infinishim.core.specs import TensorSpec

_SEARCH_LIMIT = 10_000


@functools.lru_cache(maxsize=1024)
def overlaps(first: TensorSpec, second: TensorSpec, distance: int) -> bool:
    """Whether a byte belongs to both views, `first` starting `distance` bytes after `second`.

    Slices of one buffer that interleave without touching, as q, k and v of a fused projection do, do not
    overlap. A layout too tangled to settle quickly is said to overlap.
    """
    if not first.extent or not second.extent:
        return False
    # Walking `first` forwards from its start and `second` backwards from its end, they meet if the steps
    # can add up to the gap between those two bytes.
    counts = {1: first.itemsize + second.itemsize - 2}
    for spec in (first, second):
        for size, stride in zip(spec.shape, spec.strides, strict=True):
            if stride:
                step = stride * spec.itemsize
                counts[step] = counts.get(step, 0) + size - 1
    steps = sorted(counts.items(), reverse=True)
    reach = [sum(step * count for step, count in steps[level + 1 :]) for level in range(len(steps))]
    pending = [(0, second.extent - 1 - distance)]
    searched = 0
    while pending:
        level, gap = pending.pop()
        if level == len(steps):
            return True
        step, count = steps[level]
        taken = range(max(0, -((reach[level] - gap) // step)), min(count, gap // step) + 1)
        searched += len(taken)
        if searched > _SEARCH_LIMIT:
            return True
        pending += [(level + 1, gap - step * times) for times in taken]
    return False
