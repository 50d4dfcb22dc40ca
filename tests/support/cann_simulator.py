"""A strict simulator of `torch_npu.npu_fused_infer_attention_score`, for CPU tensors. It is not CANN.

It is a torch operator with the schema of torch-npu 2.14, so torch itself rejects a wrong keyword or type. It
raises for what CANN is documented or reported to reject, and computes from the arguments as CANN reads them.
Where CANN's behaviour is unknown it does the worst: it raises for an empty row or a page id outside the pool,
and lets NaN in the unused slots of a page reach the result.
"""

import types
from itertools import pairwise

import torch

_TENSORS_BY_KEYWORD = (
    "dequant_scale1", "quant_scale1", "dequant_scale2", "quant_scale2", "quant_offset2", "antiquant_scale",
    "antiquant_offset", "key_antiquant_scale", "key_antiquant_offset", "value_antiquant_scale",
    "value_antiquant_offset", "block_table", "query_padding_size", "kv_padding_size", "key_shared_prefix",
    "value_shared_prefix",
)  # fmt: skip
_PARAMETERS = (
    "Tensor query, Tensor key, Tensor value, *, Tensor? pse_shift=None, Tensor? atten_mask=None, "
    "SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None, "
    + "".join(f"Tensor? {name}=None, " for name in _TENSORS_BY_KEYWORD)
    + "SymInt[]? actual_shared_prefix_len=None, Tensor? query_rope=None, Tensor? key_rope=None, "
    "Tensor? key_rope_antiquant_scale=None, int num_heads=1, float scale=1.0, int pre_tokens=2147483647, "
    'int next_tokens=2147483647, str input_layout="BSH", int num_key_value_heads=0, int sparse_mode=0, '
    "int inner_precise=0, int block_size=0, int antiquant_mode=0, int key_antiquant_mode=0, "
    "int value_antiquant_mode=0, bool softmax_lse_flag=False"
)
_NAME = "npu_fused_infer_attention_score"
SCHEMAS = {
    "": f"{_NAME}({_PARAMETERS}) -> (Tensor, Tensor)",
    ".out": f"{_NAME}.out({_PARAMETERS}, Tensor? workspace=None, Tensor[] out) -> (Tensor, Tensor)",
}

calls = []
"""The arguments of each call that differ from their defaults, oldest first."""


def _require(holds, rule):
    if not holds:
        raise RuntimeError(f"call aclnnFusedInferAttentionScore failed, error code is 561002: {rule}")


def _spans(ends, what):
    _require(ends is not None, f"TND needs {what}")
    _require(0 < len(ends) <= 4096, f"{what} must have 1 to 4096 entries")
    spans = list(pairwise([0, *ends]))
    _require(all(start <= end for start, end in spans), f"{what} must not fall")
    return spans


def _per_sequence(lengths, batch):
    _require(lengths is not None, "page attention needs actual_seq_lengths_kv")
    _require(len(lengths) == 1 or len(lengths) >= batch, "actual_seq_lengths_kv must have 1 or at least B entries")
    return list(lengths) * batch if len(lengths) == 1 else list(lengths[:batch])


def _split_queries(query, layout, heads, ends):
    """Each sequence's queries as (S, H, D)."""
    if layout == "TND":
        _require(query.ndim == 3 and query.shape[1] == heads, "a TND query must be (T, num_heads, D)")
        spans = _spans(ends, "actual_seq_lengths")
        _require(ends[-1] == len(query), f"the last actual_seq_lengths is {ends[-1]}, but T is {len(query)}")
        _require(len(query) <= 65536, "T must be at most 65536")
        _require(all(start < end for start, end in spans), "unverified: a sequence without queries")
        return [query[start:end] for start, end in spans]
    if layout != "BNSD" or (query.ndim == 4 and query.shape[2] != 1):
        raise NotImplementedError("the simulator has TND, and BNSD with one query")
    _require(query.ndim == 4 and query.shape[1] == heads, "a BNSD query must be (B, num_heads, S, D)")
    _require(len(query) <= 65536, "B must be at most 65536")
    return list(query.transpose(1, 2))


def _paged_keys(key, value, table, page, lengths, kv_heads, size, decode):
    """Each sequence's whole pages as (slots, Hk, D), and its length."""
    _require(page > 0 and page % 16 == 0 and page <= (512 if decode else 1024), f"block_size {page} is not supported")
    _require(key.shape == value.shape, "key and value must have one shape")
    _require(key.numel() < 2**31, "the cache must have fewer than 2**31 elements")
    if key.ndim == 4:
        _require(key.shape[1:] == (kv_heads, page, size), "a 4-D cache must be (blocks, KV_N, block_size, D)")
        key, value = key.transpose(1, 2), value.transpose(1, 2)
    else:
        _require(key.shape[1:] == (page, kv_heads * size), "a 3-D cache must be (blocks, block_size, KV_N * D)")
        _require(kv_heads * size <= 65535, "KV_N * D must be at most 65535")
        key, value = (cache.unflatten(2, (kv_heads, size)) for cache in (key, value))
    counts = [-(-length // page) for length in lengths]
    _require(table.dtype == torch.int32 and table.ndim == 2, "block_table must be 2-D int32")
    _require(len(table) == len(lengths) and table.shape[1] >= max(counts), "block_table must be (B, enough blocks)")
    _require(len(key) >= sum(counts), f"the sequences need {sum(counts)} blocks, but the cache has {len(key)}")
    _require(not decode or max(lengths) <= 262144, "a decode length must be at most 262144")
    _require(((table >= 0) & (table < len(key))).all(), "unverified: a block id outside the cache")
    pages = [row[:count].long() for row, count in zip(table, counts, strict=True)]
    return [(key[ids].flatten(0, 1), value[ids].flatten(0, 1), n) for ids, n in zip(pages, lengths, strict=True)]


def _packed_keys(key, value, ends, batch, kv_heads, size):
    _require(key.shape == value.shape and key.shape[1:] == (kv_heads, size), "TND keys must be (T, KV_N, D)")
    spans = _spans(ends, "actual_seq_lengths_kv")
    _require(len(spans) == batch and ends[-1] == len(key), "actual_seq_lengths_kv must have B entries, ending at T")
    return [(key[start:end], value[start:end], end - start) for start, end in spans]


def _attend(q, k, v, length, scale, mode, mask):
    _require(length > 0, "unverified: a sequence without keys")
    _require(mode != 3 or len(q) <= length, "sparse_mode 3 needs no more queries than keys")
    k, v = (tensor.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    slot = torch.arange(len(k))[None]
    hidden = (slot >= length).expand(len(q), -1)
    if mode:  # the mask is consulted by each key's distance from the diagonal
        ahead = slot - torch.arange(len(q))[:, None] - (length - len(q) if mode == 3 else 0)
        hidden = hidden | mask.reshape(2048, 2048)[1024][(1024 + ahead).clamp(0, 2047)].bool()
    scores = torch.einsum("ihd,jhd->hij", q.float(), k) * scale + hidden * -1e30
    return torch.einsum("hij,jhd->ihd", scores.softmax(-1), v), scores.logsumexp(-1).T[..., None]


def _simulate(
    query, key, value, *, atten_mask=None, actual_seq_lengths=None, actual_seq_lengths_kv=None, block_table=None,
    num_heads=1, scale=1.0, input_layout="BSH", num_key_value_heads=0, sparse_mode=0, block_size=0,
    softmax_lse_flag=False,
):  # fmt: skip
    kv_heads, size, decode = num_key_value_heads or num_heads, query.shape[-1], input_layout != "TND"
    _require(query.dtype in (torch.float16, torch.bfloat16), "query must be float16 or bfloat16")
    _require(query.dtype == key.dtype == value.dtype, "query, key and value must have one dtype")
    given = [tensor for tensor in (query, key, value, atten_mask, block_table) if tensor is not None]
    _require(all(tensor.is_contiguous() for tensor in given), "tensors must be contiguous")
    _require(num_heads <= 256 and num_heads % kv_heads == 0 and num_heads // kv_heads <= 64, "unsupported heads")
    if decode:
        _require(size % 16 == 0 and size <= 512, f"D = {size} is not supported")
    else:
        plain = num_heads == kv_heads and block_table is None
        _require(size in (64, 128) or (size == 192 and plain), f"D = {size} is not supported with TND")
    _require(0 <= sparse_mode <= 4, "sparse_mode must be 0 to 4")
    mode = 0 if decode else sparse_mode
    if mode >= 2:
        _require(atten_mask is not None and atten_mask.squeeze().shape == (2048, 2048), "the mask must be 2048 x 2048")
        _require(atten_mask.dtype in (torch.bool, torch.int8, torch.uint8), "the mask must be bool, int8 or uint8")
    if mode in (1, 4) or (not mode and atten_mask is not None) or (decode and block_table is None):
        raise NotImplementedError("the simulator has no full mask, no band and no dense decode")

    queries = _split_queries(query, input_layout, num_heads, actual_seq_lengths)
    if block_table is None:
        keys = _packed_keys(key, value, actual_seq_lengths_kv, len(queries), kv_heads, size)
    else:
        lengths = _per_sequence(actual_seq_lengths_kv, len(queries))
        keys = _paged_keys(key, value, block_table, block_size, lengths, kv_heads, size, decode)
    results = [_attend(q, *kv, scale, mode, atten_mask) for q, kv in zip(queries, keys, strict=True)]
    out, lse = (torch.cat(parts) for parts in zip(*results, strict=True))
    lse = lse.reshape(*query.shape[:-1], 1) if softmax_lse_flag else torch.zeros(1)
    return out.to(query.dtype).reshape(query.shape), lse


def _default(query, key, value, **options):
    calls.append({"query": query, "key": key, "value": value, **options})
    return _simulate(query, key, value, **options)


def _into(query, key, value, *, out, workspace=None, **options):
    results = _default(query, key, value, **options)
    calls[-1]["out"] = out
    _require(len(out) == 2, "out must be [attention_out, softmax_lse]")
    for target, result in zip(out, results, strict=True):
        fits = (target.shape, target.dtype) == (result.shape, result.dtype) and target.is_contiguous()
        _require(fits, f"an output must be contiguous {tuple(result.shape)} {result.dtype}")
    return tuple(target.copy_(result) for target, result in zip(out, results, strict=True))


_LIBRARY = torch.library.Library("cann_simulator", "DEF")
for _overload, _function in (("", _default), (".out", _into)):
    _LIBRARY.define(SCHEMAS[_overload])
    _LIBRARY.impl(_NAME + _overload, _function, "CPU")

torch_npu = types.ModuleType("torch_npu")
"""To stand in `sys.modules`."""
torch_npu.__version__ = "(simulator)"
torch_npu.npu_fused_infer_attention_score = torch.ops.cann_simulator.npu_fused_infer_attention_score
