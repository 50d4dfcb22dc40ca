"""The one description that every paged cache write is reduced to."""

from dataclasses import dataclass

from infinishim.core.options import always, option
from infinishim.core.specs import TensorSpec


@dataclass
class CacheWriteProblem:
    """`cache[s // P, s % P] = source[t]` for each `s = slots[t]`, exactly. Slots outside the pool are skipped.

    k is (T, Hk, D), v is (T, Hk, Dv), the caches are (N, P, Hk, D) and (N, P, Hk, Dv), and slots is (T,)
    of int32, int64 or uint32. All strides are free.
    """

    k: TensorSpec
    v: TensorSpec
    slots: TensorSpec
    k_cache: TensorSpec
    v_cache: TensorSpec
    k_scale: TensorSpec | None = option(None, "an 8-bit cache", "dtype")
    """float32 (Hk,), with caches of 8 bits: they take the source divided by its head's scale, saturated."""
    v_scale: TensorSpec | None = always(None)
    any_head_sizes: bool = always(False)
    """Whether the caller's contract has values of another size than keys."""

    @property
    def page_size(self) -> int:
        return self.k_cache.shape[1]

    @property
    def data(self) -> tuple[TensorSpec, ...]:
        return (self.k, self.v, self.k_cache, self.v_cache)
