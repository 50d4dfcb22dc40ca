"""The `*_infinilm` implementations that the router falls back to. Calling them skips routing and warnings."""

from infinishim.legacy.attention import (
    kv_caching_infinilm,
    paged_attention_infinilm,
    paged_attention_prefill_infinilm,
    paged_caching_infinilm,
)
from infinishim.legacy.rotary import rotary_embedding_infinilm
from infinishim.legacy.sampling import random_sample_infinilm, top_k_top_p_sample_infinilm, topksoftmax_infinilm
from infinishim.legacy.simple import (
    causal_softmax_infinilm,
    conv_infinilm,
    gelu_infinilm,
    gelutanh_infinilm,
    rearrange_infinilm,
    relu_infinilm,
    scaled_softmax_infinilm,
    sigmoid_infinilm,
    silu_and_mul_infinilm,
    softmax_infinilm,
    zeros_infinilm,
)

__all__ = [
    "causal_softmax_infinilm",
    "conv_infinilm",
    "gelu_infinilm",
    "gelutanh_infinilm",
    "kv_caching_infinilm",
    "paged_attention_infinilm",
    "paged_attention_prefill_infinilm",
    "paged_caching_infinilm",
    "random_sample_infinilm",
    "rearrange_infinilm",
    "relu_infinilm",
    "rotary_embedding_infinilm",
    "scaled_softmax_infinilm",
    "sigmoid_infinilm",
    "silu_and_mul_infinilm",
    "softmax_infinilm",
    "top_k_top_p_sample_infinilm",
    "topksoftmax_infinilm",
    "zeros_infinilm",
]
