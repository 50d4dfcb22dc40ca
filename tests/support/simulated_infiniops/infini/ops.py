"""A simulator of a small InfiniOps build. It logs its calls, and raises where upstream would abort."""

import contextlib
import operator
import random

import torch

from support.reference import attend
from support.upstream import Aborted, decode

calls = []
devices = ["cpu", "cuda"]
error = 0.0
"""Added to every attention result."""
lengths_kept = set()
"""Each integer `cache_seqlens` so far: upstream keeps one more operator for every one."""


def _class(*indices):
    def active_implementation_indices(device):
        return list(indices) if device in devices else []

    return type("Operator", (), {"active_implementation_indices": staticmethod(active_implementation_indices)})


PagedAttentionInfinilm, CausalSoftmaxInfinilm, TopKTopPSampleInfinilm = (_class(0) for _ in range(3))
Relu, ReshapeAndCacheFlash, TopKTopPSamplingFromLogits = (_class(0) for _ in range(3))
FlashAttnWithKvcache, Gelu = _class(16), _class(8)


def _require(holds):
    if not holds:
        raise Aborted


def _is_contiguous(tensor):
    """Upstream looks at the strides of axes of size 1 too."""
    return tensor.stride() == torch.empty(tensor.shape, device="meta").stride()


def _integer(value, low, high):
    """What the bindings raise when no overload takes the arguments."""
    if not low <= operator.index(value) < high:
        raise TypeError("incompatible function arguments")
    return value


def _log(name, stream):
    calls.append((name, _integer(stream, 0, 2**64)))  # None is no stream


def paged_attention_infinilm(
    q, k_cache, v_cache, block_tables, seq_lens, alibi_slopes, scale, out, *, stream=0, implementation_index=None
):
    """Upstream's decode."""
    _require(q.dtype != torch.float32 and q.shape[-1] in (64, 128) and block_tables.dtype == seq_lens.dtype)
    _log("paged_attention_infinilm", stream)
    out.copy_(decode(q, k_cache, v_cache, block_tables, seq_lens, scale) + error)


def flash_attn_with_kvcache(
    q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, cache_leftpad, block_table,
    alibi_slopes, softmax_scale, causal, window_size, softcap, rotary_interleaved, num_splits, return_softmax_lse,
    out, softmax_lse, *, stream=0, implementation_index=None,
):  # fmt: skip
    """Paged decode only. The overload for an integer `cache_seqlens` comes first, and takes a one-element tensor."""
    lengths = None
    with contextlib.suppress(TypeError):
        lengths = [operator.index(cache_seqlens)] * len(q)
        lengths_kept.add(lengths[0])
    lengths = lengths or cache_seqlens.tolist()
    _require(q.dtype != torch.float32 and not k_cache.shape[1] % 256 and _is_contiguous(block_table))
    _require(block_table.dtype == torch.int32 and implementation_index in (None, 16))
    _log("flash_attn_with_kvcache", stream)
    scale = softmax_scale or q.shape[-1] ** -0.5
    for row, (pages, length) in enumerate(zip(block_table.long(), lengths, strict=True)):
        keys, values = (cache[pages].flatten(0, 1)[:length] for cache in (k_cache, v_cache))
        out[row] = attend(q[row], keys, values, scale=scale, causal=causal, slopes=alibi_slopes)[0] + error


def reshape_and_cache_flash(
    key, value, slot_mapping, k_scale, v_scale, kv_cache_dtype, key_cache, value_cache, *, stream=0,
    implementation_index=None,
):  # fmt: skip
    _require(slot_mapping.dtype == torch.int64 and k_scale.dtype == v_scale.dtype == torch.float32)
    _log("reshape_and_cache_flash", stream)
    for token, slot in enumerate(slot_mapping.tolist()):
        if slot >= 0:
            place = divmod(slot, key_cache.shape[1])
            key_cache[place], value_cache[place] = key[token], value[token]


def _draw(logits, k, seed, offset, out):
    for row, scores in enumerate(logits):
        best = scores.topk(len(scores) if k is None else int(k[row % len(k)])).indices.tolist()
        out[row] = random.Random(f"{seed} {offset + row}").choice(best)


def top_k_top_p_sample_infinilm(logits, k, p, seed, offset, out, *, stream=0, implementation_index=None):
    """Uniform over the top k, from a generator of its own."""
    _require(out.dtype == torch.int32)
    _draw(logits, k, _integer(seed, 0, 2**64), _integer(offset, 0, 2**64), out)
    _log("top_k_top_p_sample_infinilm", stream)


def top_k_top_p_sampling_from_logits(
    logits, top_k, top_p, indices, filter_apply_order, deterministic, check_nan, seed, offset, out, *, stream=0,
    implementation_index=None,
):  # fmt: skip
    """Draws what the legacy sampler does. Its seed is signed."""
    _require(deterministic and top_k.shape == top_p.shape == out.shape and out.dtype == torch.int32)
    seed = random.getrandbits(63) if seed is None else _integer(seed, -(2**63), 2**63)
    _draw(logits, top_k, seed % 2**64, offset or 0, out)
    _log("top_k_top_p_sampling_from_logits", stream)


def causal_softmax_infinilm(input, out, *, stream=0, implementation_index=None):
    _log("causal_softmax_infinilm", stream)
    hidden = torch.ones_like(input, dtype=torch.bool).triu(input.shape[-1] - input.shape[-2] + 1)
    out.copy_(input.masked_fill(hidden, -torch.inf).softmax(-1))


def relu(input, out, *, stream=0, implementation_index=None):
    if input.device.type not in devices:
        raise ValueError(f"no implementation of Relu for {input.device.type}")
    _log("relu", stream)
    out.copy_(input.clamp(min=0) + error)


def gelu(input, approximate, out, *, stream=0, implementation_index=None):
    """Torch's own operator behind the bindings, as in a build with `WITH_TORCH`."""
    _log("gelu", stream)
    out.copy_(torch.nn.functional.gelu(input, approximate=approximate))


def gemm(a, b, out, *, stream=0, implementation_index=None):
    _log("gemm", stream)
