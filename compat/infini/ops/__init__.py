"""Stands in for `infini.ops`: a function and a class for each operator. Outputs are arguments."""

from typing import Any as _Any

from infinishim.compat.infini.ops.attention import (
    kv_caching_infinilm,
    paged_attention_infinilm,
    paged_attention_prefill_infinilm,
    paged_caching_infinilm,
)
from infinishim.compat.infini.ops.classes import operator_class as _operator_class
from infinishim.compat.infini.ops.flash import flash_attn_varlen_func, flash_attn_with_kvcache, reshape_and_cache_flash
from infinishim.compat.infini.ops.rotary import rotary_embedding, rotary_embedding_infinilm
from infinishim.compat.infini.ops.sampling import (
    random_sample_infinilm,
    top_k_top_p_sample_infinilm,
    top_k_top_p_sampler,
    top_k_top_p_sampling_from_logits,
    topk_softmax,
    topksoftmax_infinilm,
)
from infinishim.compat.infini.ops.simple import (
    causal_softmax,
    convolution,
    copy,
    fill,
    gelu,
    relu,
    scaled_softmax,
    sigmoid,
    silu_and_mul,
    softmax,
)
from infinishim.compat.infini.ops.simple_legacy import (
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
from infinishim.routing import catalogue as _catalogue

__all__ = [
    "causal_softmax",
    "causal_softmax_infinilm",
    "conv_infinilm",
    "convolution",
    "copy",
    "fill",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "gelu",
    "gelu_infinilm",
    "gelutanh_infinilm",
    "kv_caching_infinilm",
    "paged_attention_infinilm",
    "paged_attention_prefill_infinilm",
    "paged_caching_infinilm",
    "random_sample_infinilm",
    "rearrange_infinilm",
    "relu",
    "relu_infinilm",
    "reshape_and_cache_flash",
    "rotary_embedding",
    "rotary_embedding_infinilm",
    "scaled_softmax",
    "scaled_softmax_infinilm",
    "sigmoid",
    "sigmoid_infinilm",
    "silu_and_mul",
    "silu_and_mul_infinilm",
    "softmax",
    "softmax_infinilm",
    "top_k_top_p_sample_infinilm",
    "top_k_top_p_sampler",
    "top_k_top_p_sampling_from_logits",
    "topk_softmax",
    "topksoftmax_infinilm",
    "zeros_infinilm",
]

for _entry in _catalogue.ENTRIES:
    if _entry.module == _catalogue.OPS:
        globals()[_entry.class_name] = _operator_class(_entry, globals()[_entry.name])
        __all__ += [_entry.class_name]


def _host_range_profile_compiled() -> bool:
    """Whether upstream's host profiler is built in, which it never is here."""
    return False


def __getattr__(name: str) -> _Any:
    raise AttributeError(
        f"infini.ops.{name} is outside infinishim's scope, which is the *_infinilm operators and their "
        "replacements; install InfiniOps for any other"
    )


def __dir__() -> list[str]:
    return __all__
