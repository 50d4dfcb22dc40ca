"""The description of a write to a dense cache."""

from dataclasses import dataclass

from infinishim.core.specs import TensorSpec


@dataclass
class DenseWriteProblem:
    """`cache[b, :, starts[b] + s] = source[b, :, s]`, exactly. Tokens that fall outside the cache are skipped.

    k and v are (batch, heads, tokens, size), the caches are (batch, heads, capacity, size), and starts is
    (batch,). All strides are free, and the values' size may differ from the keys'.
    """

    k: TensorSpec
    v: TensorSpec
    starts: TensorSpec
    k_cache: TensorSpec
    v_cache: TensorSpec

    @property
    def tokens(self) -> int:
        return self.k.shape[2]

    @property
    def capacity(self) -> int:
        return self.k_cache.shape[2]
