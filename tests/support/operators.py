"""One small call of every `infini.ops` operator, and what it must write, worked out in float64."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from . import DEVICE
from .paged import Batch
from .reference import rotate

UNWRITTEN = 77


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=torch.float64).to(dtype).to(DEVICE)


def blank(*shape, dtype=torch.float32):
    return torch.full(shape, UNWRITTEN).to(dtype).to(DEVICE)


def ints(values, dtype=torch.int64):
    return torch.tensor(values).to(dtype).to(DEVICE)


def spread(tensor):
    """The same values with a gap after each, and the axes laid out in reverse."""
    memory = torch.full((*reversed(tensor.shape), 2), UNWRITTEN).to(tensor.dtype).to(tensor.device)
    return memory[..., 0].permute(tuple(reversed(range(tensor.ndim)))).copy_(tensor)


def assert_near(actual, expected, rtol, atol=None):
    expected = expected.to(actual.device).double()
    torch.testing.assert_close(actual.double(), expected, rtol=rtol, atol=rtol if atol is None else atol)


def gelu(x):
    return x * (1 + torch.erf(x / 2**0.5)) / 2


def gelu_tanh(x):
    return x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2


def relu(x):
    return torch.where(x < 0, 0, x)


def sigmoid(x):
    return 1 / (1 + torch.exp(-x))


def silu_and_mul(x):
    half = x.shape[-1] // 2
    return x[..., :half] * sigmoid(x[..., :half]) * x[..., half:]


def softmax(x, dim=-1):
    return x.exp() / x.exp().sum(dim, keepdim=True)


def causal_softmax(x):
    weights = x.exp().tril(x.shape[-1] - x.shape[-2])
    return weights / weights.sum(-1, keepdim=True)


class Example(NamedTuple):
    keywords: dict
    """Every argument, under upstream's name and in upstream's order."""
    expected: dict
    """By name, what each written argument holds afterwards."""

    @property
    def args(self):
        return tuple(self.keywords.values())

    def assert_written(self):
        for name, expected in self.expected.items():
            actual = self.keywords[name]
            assert_near(actual, expected.reshape(actual.shape), 4e-3 if actual.dtype == torch.float16 else 1e-5)


def _unary(reference, first="input", **options):
    def build(rows):
        x = randn(rows, 8)
        expected = reference(x.double())
        return Example({first: x, **options, "out": blank(*expected.shape)}, {"out": expected})

    return build


def _conv(**options):
    def build(rows):
        x, weight, bias = randn(rows, 2, 19), randn(3, 2, 3), randn(3)
        expected = functional.conv1d(x.double(), weight.double(), bias.double(), stride=2, padding=1)
        keywords = {"input": x, "weight": weight, "bias": bias, **options, "groups": 1, "out": blank(rows, 3, 10)}
        return Example(keywords, {"out": expected})

    return build


def _rotary_legacy(rows):
    x, sin, cos, positions = randn(rows, 2, 8), randn(9, 4), randn(9, 4), ints(range(rows, 0, -1))
    keywords = {"input": x, "pos_ids": positions, "sin_table": sin, "cos_table": cos, "is_neox": True}
    return Example({**keywords, "out": blank(*x.shape)}, {"out": rotate(x, cos[positions], sin[positions], True)})


def _rotary(rows):
    q, k, table, positions = randn(rows, 4, 8), randn(rows, 2, 8), randn(9, 8), ints(range(rows, 0, -1))
    keywords = {"positions": positions, "query": q, "key": k, "cos_sin_cache": table, "head_size": 8, "is_neox": True}
    cos, sin = table[positions].chunk(2, -1)
    expected = {"query": rotate(q, cos, sin, False), "key": rotate(k, cos, sin, False)}
    return Example({**keywords, "rope_dim_offset": 0, "inverse": False}, expected)


def _kv_caching(rows):
    k, v, caches = randn(rows, 2, 2, 8), randn(rows, 2, 2, 8), blank(2, rows, 2, 9, 8)
    expected = caches.clone()
    for row in range(rows):
        expected[0, row, :, row : row + 2], expected[1, row, :, row : row + 2] = k[row], v[row]
    keywords = {"k": k, "v": v, "past_kv_lengths": ints(range(rows))}
    keywords |= {"k_cache": caches[0].clone(), "v_cache": caches[1].clone()}
    return Example(keywords, {"k_cache": expected[0], "v_cache": expected[1]})


def _cache_write(canonical):
    def build(rows):
        k, v, slots = randn(rows, 2, 8), randn(rows, 2, 8), ints(range(3, 3 + rows))
        expected = [torch.cat([blank(3, 2, 8), new, blank(9 - rows, 2, 8)]).view(3, 4, 2, 8) for new in (k, v)]
        if canonical:
            keywords = {"key": k, "value": v, "slot_mapping": slots, "k_scale": randn(1), "v_scale": randn(1)}
            keywords |= {"kv_cache_dtype": "auto", "key_cache": blank(3, 4, 2, 8), "value_cache": blank(3, 4, 2, 8)}
        else:
            keywords = {"k": k, "v": v, "slot_mapping": slots}
            keywords |= {"k_cache": blank(3, 2, 4, 8), "v_cache": blank(3, 2, 4, 8)}
            expected = [cache.transpose(1, 2) for cache in expected]
        return Example(keywords, dict(zip(list(keywords)[-2:], expected, strict=True)))

    return build


def _attention(queries, keywords_of):
    def build(rows):
        batch = Batch([queries] * rows, range(14, 14 + rows), device=DEVICE)
        batch.out.fill_(UNWRITTEN)
        return Example(keywords_of(batch), {"out": batch.expected()})

    return build


def _paged(b, **offsets):
    keywords = {"q": b.q, "k_cache": b.k_cache, "v_cache": b.v_cache, "block_tables": b.table, "seq_lens": b.lens}
    return {**keywords, **offsets, "alibi_slopes": None, "scale": b.scale, "out": b.out}


def _kvcache(b):
    return {
        "q": b.q[:, None], "k_cache": b.k_paged, "v_cache": b.v_paged, "k": None, "v": None, "rotary_cos": None,
        "rotary_sin": None, "cache_seqlens": b.lens, "cache_batch_idx": None, "cache_leftpad": None,
        "block_table": b.table, "alibi_slopes": None, "softmax_scale": None, "causal": True, "window_size": [-1, -1],
        "softcap": 0.0, "rotary_interleaved": True, "num_splits": 0, "return_softmax_lse": False,
        "out": b.out[:, None], "softmax_lse": None,
    }  # fmt: skip


def _varlen(b):
    return {
        "q": b.q, "k": b.k_paged, "v": b.v_paged, "cu_seqlens_q": b.cu_q, "cu_seqlens_k": b.cu_k,
        "alibi_slopes": None, "block_table": b.table, "max_seqlen_q": 3, "max_seqlen_k": 32, "dropout_p": 0.0,
        "softmax_scale": None, "causal": True, "window_size": (-1, -1), "softcap": 0.0, "deterministic": False,
        "return_attn_probs": False, "out": b.out, "softmax_lse": None, "s_dmask": None,
    }  # fmt: skip


def _random_sample(rows):
    logits = randn(3 * rows)
    keywords = {"logits": logits, "random_val": 0.999, "topp": 1.0, "topk": 2, "temperature": 50.0}
    return Example({**keywords, "out": blank(dtype=torch.int32)}, {"out": logits.topk(2).indices[1]})


def _greedy(k, p, **options):
    def build(rows):
        logits = randn(rows, 11)
        keywords = {"logits": logits, k: ints([1] * rows), p: randn(rows).fill_(0.9), **options}
        return Example({**keywords, "out": blank(rows, dtype=torch.int32)}, {"out": logits.argmax(1)})

    return build


def _experts(canonical):
    def build(rows):
        x = randn(rows, 6)
        expected = softmax(x.double()).topk(2)
        if canonical:
            keywords = {"gating_output": x, "bias": None, "is_padding": None, "renormalize": False}
            names = "topk_weights", "topk_indices", "token_expert_indices"
            expected = *expected, torch.arange(rows)[:, None] + torch.tensor([0, rows])
        else:
            keywords, names = {"input": x, "topk": 2, "norm": False}, ("values", "indices")
        keywords |= {name: blank(rows, 2, dtype=torch.int32 if at else torch.float32) for at, name in enumerate(names)}
        return Example(keywords, dict(zip(names, expected, strict=True)))

    return build


_TWINS = {
    "relu": _unary(relu),
    "sigmoid": _unary(sigmoid),
    "silu_and_mul": _unary(silu_and_mul),
    "softmax": _unary(lambda x: softmax(x, 0), dim=0, dtype=None),
    "scaled_softmax": _unary(lambda x: softmax(x / 2), scale=0.5),
    "causal_softmax": _unary(causal_softmax),
}

EXAMPLES: dict[str, Callable[[int], Example]] = {
    **_TWINS,
    **{f"{name}_infinilm": build for name, build in _TWINS.items()},
    "gelu": _unary(gelu_tanh, approximate="tanh"),
    "gelu_infinilm": _unary(gelu, approximate=""),
    "gelutanh_infinilm": _unary(gelu_tanh),
    "copy": _unary(torch.clone, "src", non_blocking=False),
    "rearrange_infinilm": _unary(torch.clone),
    "fill": _unary(lambda x: 0 * x + 2.5, value=2.5),
    "zeros_infinilm": _unary(torch.zeros_like),
    "convolution": _conv(stride=[2], padding=[1], dilation=[1], transposed=False, output_padding=[0]),
    "conv_infinilm": _conv(padding=(1,), stride=(2,), dilation=(1,)),
    "rotary_embedding": _rotary,
    "rotary_embedding_infinilm": _rotary_legacy,
    "kv_caching_infinilm": _kv_caching,
    "reshape_and_cache_flash": _cache_write(canonical=True),
    "paged_caching_infinilm": _cache_write(canonical=False),
    "flash_attn_with_kvcache": _attention(1, _kvcache),
    "paged_attention_infinilm": _attention(1, _paged),
    "flash_attn_varlen_func": _attention(3, _varlen),
    "paged_attention_prefill_infinilm": _attention(3, lambda b: _paged(b, cum_seq_lens_q=b.cu_q)),
    "random_sample_infinilm": _random_sample,
    "top_k_top_p_sample_infinilm": _greedy("k", "p", seed=2**63 + 5, offset=3),
    "top_k_top_p_sampler": _greedy("k", "p"),
    "top_k_top_p_sampling_from_logits": _greedy(
        "top_k", "top_p", indices=None, filter_apply_order="top_k_first", deterministic=True, check_nan=False,
        seed=-5, offset=None,
    ),
    "topk_softmax": _experts(canonical=True),
    "topksoftmax_infinilm": _experts(canonical=False),
}  # fmt: skip
"""By operator, a function from a batch size of 2 to 7 to its example."""
