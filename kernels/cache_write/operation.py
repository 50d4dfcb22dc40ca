"""The one description that every paged cache write is reduced to."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...core.operation import Pool, TritonOperation, do_nothing
from ...core.platform import Platform
from ...core.reasons import Reason
from ...core.specs import TensorSpec
from ...core.views import Runner


@dataclass
class CacheWrite(TritonOperation):
    """`cache[s // P, s % P] = source[t]` for each `s = slots[t]`, exactly. Slots outside the pool are skipped.

    k is (T, Hk, D), v is (T, Hk, Dv), the caches are (N, P, Hk, D) and (N, P, Hk, Dv), and slots is (T,)
    of int32, int64 or uint32. All strides are free.
    """

    k: TensorSpec
    v: TensorSpec
    slots: TensorSpec
    k_cache: TensorSpec
    v_cache: TensorSpec

    @property
    def page_size(self) -> int:
        return self.k_cache.shape[1]

    @property
    def data(self) -> tuple[TensorSpec, ...]:
        return (self.k, self.v, self.k_cache, self.v_cache)

    def prepare_torch(self, platform: Platform) -> Runner:
        from .scatter import prepare

        return prepare(self)

    def prepare_triton(self, platform: Platform) -> Runner:
        from .kernel import prepare

        return prepare(self, platform)

    def prepare_trivial(self) -> Runner | None:
        return None if self.k.numel and self.k_cache.numel else do_nothing

    def torch_costs(self, platform: Platform) -> Iterator[Reason]:
        yield Reason("copy", "splits the slots into pages and offsets, and copies the rows to keep if it skips any")
        if platform.is_accelerator:
            yield Reason("host-sync", "counts the slots to skip on the host")

    def prepare_check(self, thorough: bool) -> Runner:
        from .checks import prepare

        return prepare(self, thorough)

    def prepare_reference(self, platform: Platform) -> Runner:
        from .reference import prepare

        return prepare(self)

    def pools(self) -> Iterator[Pool]:
        yield Pool((self.k_cache, self.v_cache), (self.slots,), self.page_size)
