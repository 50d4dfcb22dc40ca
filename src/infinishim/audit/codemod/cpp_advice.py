"""The canonical call to write at a C++ site, in terms of the legacy call's parameters."""

from infinishim.routing.catalogue import CATALOGUE, OPS, Entry

_NONE = "std::nullopt"
_CACHES = "k_cache->permute({0, 2, 1, 3}), v_cache->permute({0, 2, 1, 3})"


def _kvcache(q: str, caches: str, lengths: str, table: str, out: str) -> str:
    return (
        f"{q}, {caches}, {_NONE}, {_NONE}, {_NONE}, {_NONE}, {lengths}, {_NONE}, {_NONE}, {table}, alibi_slopes, "
        f"scale, true, {{-1, -1}}, 0.0, true, 0, false, {out}, {_NONE}"
    )


def _varlen(keys: str, offsets: str, table: str, bounds: str) -> str:
    return (
        f"q, {keys}, {offsets}, alibi_slopes, {table}, {bounds}, 0.0, scale, true, {{-1, -1}}, 0.0, false, false, "
        f"out, {_NONE}, {_NONE}"
    )


_INDEX_16 = "select implementation 16"
_ARGUMENTS = {
    "paged_attention": (
        _kvcache("q->unsqueeze(1)", _CACHES, "seq_lens", "block_tables", "out->unsqueeze(1)"),
        "the indices are int32 and the block size is a multiple of 256",
    ),
    "paged_attention_prefill": (
        _varlen(_CACHES, "cum_seq_lens_q, offsets", "block_tables", "q->size(0), max_len"),
        f"offsets is 0 and the running sum of seq_lens, in int32, max_len bounds seq_lens, and you {_INDEX_16}",
    ),
    "mha_kvcache": (_kvcache("q", "k_cache, v_cache", "seqlens_k", "block_table", "out"), ""),
    "mha_varlen": (
        _varlen("k, v", "cum_seqlens_q, cum_seqlens_k", "block_table", "max_seqlen_q, max_seqlen_k"),
        f"you {_INDEX_16}",
    ),
    "paged_caching": (f'k, v, slot_mapping, one, one, "auto", {_CACHES}', "one is any float32 tensor of size 1"),
    "rotary_embedding": (
        f"pos_ids, out, {_NONE}, cos_sin, head_size, !is_neox",
        "out holds the input, pos_ids is int64, and cos_sin joins the two tables, cosines first",
    ),
    "rope": (
        f"pos_ids, out, {_NONE}, cos_sin, head_size, algo == Algo::GPT_NEOX",
        "out holds x, pos_ids is int64, and cos_sin joins the two tables, cosines first",
    ),
    "top_k_top_p_sample": (
        f'logits, k, p, {_NONE}, "top_k_first", true, false, static_cast<int64_t>(seed), offset, out',
        "k and p have one element for each row",
    ),
    "topksoftmax": (
        f"input, {_NONE}, {_NONE}, norm, values, indices, scratch",
        "scratch is a new tensor like indices, and all are contiguous",
    ),
    "gelu": ('input, "none", out', ""),
    "gelutanh": ('input, "tanh", out', ""),
    "softmax": ("input, dim, dtype, out", ""),
    "scaled_softmax": ("input, scale, out", ""),
    "rearrange": ("input, false, out", ""),
    "zeros": ("input, 0.0, out", ""),
    "conv": (
        "input, weight, bias, stride, padding, dilation, false, zeros, groups, out",
        "zeros has a 0 for each spatial dimension; mind that stride now comes before padding",
    ),
    **dict.fromkeys(("relu", "sigmoid", "silu_and_mul", "causal_softmax"), ("input, out", "")),
}


def cpp_advice(entry: Entry) -> str:
    """For an operator that has a replacement."""
    arguments, condition = _ARGUMENTS[entry.name.removesuffix("_infinilm")]
    call = f"infini::ops::{CATALOGUE[f'{OPS}.{entry.replacement}'].class_name}::Call(handle, config, {arguments})"
    return f"call {call}" + (f", where {condition}" if condition else "")
