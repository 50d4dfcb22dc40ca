"""The legacy write to a dense cache."""

from ...core.expect import INDEX_DTYPES, Sizes, expect, expect_dtype, expect_one_dtype, expect_writable
from ...core.signature import Input, Written
from ...kernels.kv_caching import DenseWrite
from ...kernels.torch_call import FLOAT_DTYPES


def kv_caching(k: Input, v: Input, past_kv_lengths: Input, k_cache: Written, v_cache: Written) -> DenseWrite:
    sizes = Sizes()
    sizes.match(k, "batch kv_heads tokens head_dim")
    sizes.match(v, "batch kv_heads tokens value_dim")
    sizes.match(past_kv_lengths, "batch")
    sizes.match(k_cache, "batch kv_heads capacity head_dim")
    sizes.match(v_cache, "batch kv_heads capacity value_dim")
    fits = sizes["tokens"] <= sizes["capacity"]
    expect(fits, "the shape of k", k.shape, f"at most the {sizes['capacity']} tokens that k_cache holds")
    expect_one_dtype(FLOAT_DTYPES, k, v, k_cache, v_cache)
    expect_dtype(INDEX_DTYPES, past_kv_lengths)
    expect_writable(k_cache, v_cache)
    return DenseWrite(k, v, past_kv_lengths, k_cache, v_cache)
