"""The calls that upstream's kernels can serve.

Outside these limits they abort the process or, in a release build, compute something else without a word.
Only what our own contracts leave open is stated. A limit that upstream merely assumes counts as one.
"""

from collections.abc import Callable, Iterator
from types import SimpleNamespace

from infinishim.canonical.providers.infiniops.limits import FLOAT, HALF, MODEL, sampler_limits
from infinishim.core.call import Call
from infinishim.core.specs import TensorSpec
from infinishim.routing.catalogue import CORE, FUNCTIONAL, OPS

Limit = Callable[[SimpleNamespace], object]
"""True if a call, whose arguments and `platform` it gets by name, keeps to it."""

INTEGERS = ("int8", "int16", "int32", "int64", "uint8")
INT32_OR_64 = ("int32", "int64")

_GPUS = frozenset({"nvidia", "metax", "iluvatar", "moore"})
_ACCELERATORS = _GPUS | {"hygon", "ascend", "cambricon"}

CORE_VENDORS = {
    "paged_attention": _ACCELERATORS,
    "paged_attention_prefill": _ACCELERATORS,
    "paged_caching": _ACCELERATORS,
    "kv_caching": frozenset({"nvidia", "metax", "iluvatar", "hygon"}),
    "mha_varlen": _GPUS,
    "mha_kvcache": _GPUS,
    "rope": _ACCELERATORS | {"cpu"},
    "random_sample": _ACCELERATORS | {"cpu"},
}
"""Where InfiniCore is known to have a kernel. `infini.ops` needs no such table, as its classes can be asked."""


def _given(args: SimpleNamespace, names: str) -> Iterator[TensorSpec]:
    return (spec for name in names.split() if (spec := getattr(args, name)) is not None)


def _each(names: str, holds: Callable[[TensorSpec], object]) -> Limit:
    return lambda args: all(map(holds, _given(args, names)))


def _one_dtype(names: str, allowed: tuple[str, ...]) -> Limit:
    return lambda args: any(all(spec.dtype == dtype for spec in _given(args, names)) for dtype in allowed)


def _one_shape(names: str) -> Limit:
    return lambda args: len({spec.shape for spec in _given(args, names)}) == 1


def _rank(names: str, *allowed: int) -> Limit:
    return _each(names, lambda spec: spec.ndim in allowed)


def _dense(names: str) -> Limit:
    return _each(names, lambda spec: spec.strides[-1:] in ((), (1,)))


def _contiguous(names: str) -> Limit:
    return _each(names, lambda spec: spec.is_strictly_contiguous)


def _packed_heads(names: str) -> Limit:
    """Of tensors (tokens, heads, size)."""
    return _each(names, lambda spec: spec.shape[1] == 1 or spec.strides[1] == spec.shape[2])


def _paged_attention(head_sizes: set[tuple[int, int]], vectors: str) -> tuple[Limit, ...]:
    return (
        _one_dtype("q", HALF),
        lambda args: (args.k_cache.shape[-1], args.v_cache.shape[-1]) in head_sizes,
        _one_dtype(f"block_tables {vectors}", ("int32", "int64", "uint32")),
        _dense(f"q k_cache v_cache out block_tables alibi_slopes {vectors}"),
        _rank("alibi_slopes", 1),
    )


def _flash_attention(k: str, v: str, indices: str) -> tuple[Limit, ...]:
    """This leaves out `mha_varlen`'s dense fallback, which ignores the values of the offsets."""
    return (
        _one_dtype("q", HALF),
        _one_shape(f"{k} {v}"),
        _each("q", lambda q: q.shape[-1] <= 256 and not q.shape[-1] % 8),
        _each(k, lambda keys: keys.ndim == 3 or not keys.shape[1] % 256),
        _one_dtype(indices, ("int32",)),
        _contiguous(f"{indices} alibi_slopes"),
        _dense(f"q {k} {v} out"),
    )


def _rotary(x: str) -> tuple[Limit, ...]:
    def fits(args: SimpleNamespace) -> bool:
        batch, tokens = (1, *getattr(args, x).shape)[-4:-2]
        return args.sin_table.shape[0] >= tokens and args.pos_ids.shape in ((tokens,), (batch, tokens))

    return _dense(f"{x} out pos_ids"), _contiguous("sin_table cos_table"), fits


_OPS_HEAD_SIZES = {(64, 64), (128, 128)}
_CORE_HEAD_SIZES = {*_OPS_HEAD_SIZES, (192, 192), (256, 256), (576, 576), (576, 512)}

_PAGED_CACHING = (
    _one_dtype("k v k_cache v_cache", MODEL),
    _one_dtype("slot_mapping", ("int64",)),
    _dense("k v slot_mapping k_cache v_cache"),
    _packed_heads("k v"),
)
_KV_CACHING = (
    _one_dtype("k v k_cache v_cache", MODEL),
    _one_shape("k v"),
    _one_shape("k_cache v_cache"),
    _one_dtype("past_kv_lengths", INT32_OR_64),
    _dense("past_kv_lengths"),
)
_RANDOM_SAMPLE = (_contiguous("logits"),)
_COPY = (_one_dtype("input", FLOAT + INTEGERS),)

LIMITS: dict[str, tuple[Limit, ...]] = {
    f"{OPS}.paged_attention_infinilm": _paged_attention(_OPS_HEAD_SIZES, "seq_lens"),
    f"{OPS}.paged_attention_prefill_infinilm": _paged_attention(_OPS_HEAD_SIZES, "seq_lens cum_seq_lens_q"),
    f"{OPS}.paged_caching_infinilm": (*_PAGED_CACHING, _one_shape("k v")),
    f"{OPS}.kv_caching_infinilm": _KV_CACHING,
    f"{OPS}.rotary_embedding_infinilm": (
        *_rotary("input"),
        _one_dtype("input out", MODEL),
        _one_dtype("sin_table cos_table", MODEL),
        _one_dtype("pos_ids", INT32_OR_64),
    ),
    f"{OPS}.random_sample_infinilm": _RANDOM_SAMPLE,
    f"{OPS}.top_k_top_p_sample_infinilm": (
        lambda args: not any(sampler_limits(args.platform, args.logits, args.k, args.p, args.out)),
    ),
    f"{OPS}.topksoftmax_infinilm": (_one_dtype("values", ("float32",)), _one_dtype("indices", ("int32",))),
    f"{OPS}.gelu_infinilm": (),
    f"{OPS}.gelutanh_infinilm": (),
    f"{OPS}.relu_infinilm": (),
    f"{OPS}.sigmoid_infinilm": (),
    f"{OPS}.silu_and_mul_infinilm": (_contiguous("input out"),),
    f"{OPS}.softmax_infinilm": (lambda args: args.input.ndim and args.dtype is None,),
    f"{OPS}.scaled_softmax_infinilm": (_one_dtype("input out", MODEL), _contiguous("input out")),
    f"{OPS}.causal_softmax_infinilm": (_one_dtype("input out", MODEL), _rank("input", 2, 3), _dense("input out")),
    f"{OPS}.rearrange_infinilm": _COPY,
    f"{OPS}.zeros_infinilm": _COPY,
    f"{OPS}.conv_infinilm": (_one_dtype("input weight bias out", MODEL),),
    f"{CORE}.paged_attention": (*_paged_attention(_CORE_HEAD_SIZES, "cache_lens"), _packed_heads("q")),
    f"{CORE}.paged_attention_prefill": _paged_attention(_CORE_HEAD_SIZES, "history_lens cu_seqlens_q"),
    f"{CORE}.paged_caching": (*_PAGED_CACHING, lambda args: args.k.shape[0] == args.slot_mapping.shape[0]),
    f"{CORE}.kv_caching": _KV_CACHING,
    f"{CORE}.mha_varlen": _flash_attention("k", "v", "cum_seqlens_q cum_seqlens_k block_table"),
    f"{CORE}.mha_kvcache": _flash_attention("k_cache", "v_cache", "seqlens_k block_table"),
    f"{FUNCTIONAL}.rope": (*_rotary("x"), _one_dtype("x out sin_table cos_table", FLOAT)),
    f"{FUNCTIONAL}.random_sample": (*_RANDOM_SAMPLE, _rank("out", 0)),
}


def meets_preconditions(call: Call) -> bool:
    """Whether upstream's kernel can serve this valid call, on a device that it has one for."""
    args = SimpleNamespace(platform=call.platform, **dict(zip(call.names, call.values, strict=True)))
    return all(spec.numel for spec in call.tensors) and all(limit(args) for limit in LIMITS[call.operator])
