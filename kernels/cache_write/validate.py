"""What every cache-write contract demands, once its own shapes are matched."""

from ...core.errors import InvalidCallError
from ...core.expect import INDEX_DTYPES, MODEL_DTYPES, expect_dtype, expect_one_dtype, expect_writable
from ...core.specs import TensorSpec
from .operation import CacheWrite


def cache_write(
    k: TensorSpec, v: TensorSpec, slots: TensorSpec, k_cache: TensorSpec, v_cache: TensorSpec
) -> CacheWrite:
    """The write of one row of k and v per slot into token-major caches. Further rows are ignored."""
    expect_one_dtype(MODEL_DTYPES, k, v, k_cache, v_cache)
    expect_dtype(INDEX_DTYPES, slots)
    expect_writable(k_cache, v_cache)
    tokens = slots.shape[0]
    if tokens > k.shape[0]:
        raise InvalidCallError(f"{slots.name} has {tokens} slots; needs at most the {k.shape[0]} rows of {k.name}")
    return CacheWrite(k.head(tokens), v.head(tokens), slots, k_cache, v_cache)
