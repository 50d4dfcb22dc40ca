"""The cache write, joined to its implementations."""

from collections.abc import Iterator

from infinishim.core.errors import InvalidCallError
from infinishim.core.expect import INDEX_DTYPES, MODEL_DTYPES, expect_dtype, expect_one_dtype, expect_writable
from infinishim.core.operation import Pool, TritonOperation, do_nothing
from infinishim.core.platform import Platform
from infinishim.core.reasons import Reason
from infinishim.core.specs import TensorSpec
from infinishim.core.views import Runner
from infinishim.kernels.cache_write.problem import CacheWriteProblem
from infinishim.kernels.quantised import Scales

OPTIONS = ("k_scale",)
"""Those that both the torch implementation and the Triton kernel honour."""


class CacheWrite(CacheWriteProblem, TritonOperation):
    """See `CacheWriteProblem` for its fields and their meaning."""

    def prepare_torch(self, platform: Platform) -> Runner:
        from infinishim.kernels.cache_write.scatter import prepare

        return prepare(self)

    def prepare_triton(self, platform: Platform) -> Runner:
        from infinishim.kernels.cache_write.kernel import prepare

        return prepare(self, platform)

    def prepare_trivial(self) -> Runner | None:
        return None if self.k.numel and self.k_cache.numel else do_nothing

    def torch_costs(self, platform: Platform) -> Iterator[Reason]:
        yield Reason("copy", "splits the slots into pages and offsets, and copies the rows to keep if it skips any")
        if platform.is_accelerator:
            yield Reason("host-sync", "counts the slots to skip on the host")

    def prepare_check(self, thorough: bool) -> Runner:
        from infinishim.kernels.cache_write.value_checks import prepare

        return prepare(self, thorough)

    def prepare_reference(self, platform: Platform) -> Runner:
        from infinishim.kernels.cache_write.reference import prepare

        return prepare(self)

    def pools(self) -> Iterator[Pool]:
        yield Pool((self.k_cache, self.v_cache), (self.slots,), self.page_size)


def cache_write(
    k: TensorSpec,
    v: TensorSpec,
    slots: TensorSpec,
    k_cache: TensorSpec,
    v_cache: TensorSpec,
    scales: Scales = (None, None),
) -> CacheWrite:
    """The write of one row of k and v per slot into token-major caches. Further rows are ignored."""
    expect_one_dtype(MODEL_DTYPES, k, v, *(() if scales[0] else (k_cache, v_cache)))
    expect_dtype(INDEX_DTYPES, slots)
    expect_writable(k_cache, v_cache)
    tokens = slots.shape[0]
    if tokens > k.shape[0]:
        raise InvalidCallError(f"{slots.name} has {tokens} slots; needs at most the {k.shape[0]} rows of {k.name}")
    return CacheWrite(k.head(tokens), v.head(tokens), slots, k_cache, v_cache, *scales)
