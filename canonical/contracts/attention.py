"""Canonical attention and its cache write. Paged caches are token-major."""

from infinishim.canonical.limits import contract_limits, within, write_contract_limits
from infinishim.core.errors import InvalidCallError
from infinishim.core.expect import Sizes, either, expect, expect_together
from infinishim.core.signature import Appended, AppendedTo, Input, Ints, Output, Written
from infinishim.kernels.attention import Attention
from infinishim.kernels.attention.metadata_checks import match_slopes, match_varlen, validated
from infinishim.kernels.cache_write import CacheWrite
from infinishim.kernels.cache_write.operation import cache_write
from infinishim.kernels.quantised import expect_scale, scales_of

_CACHE_DTYPES = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "int8": "int8"}


def _window(causal: bool, window_size: tuple[int, ...]) -> tuple[int, int]:
    valid = len(window_size) == 2 and min(window_size) >= -1
    expect(valid, "window_size", window_size, "(left, right), each at least -1")
    # No sequence reaches 2**30 tokens, and a narrower bound cannot overflow a kernel's 32-bit positions.
    return min(window_size[0], 2**30), 0 if causal else min(window_size[1], 2**30)


def _scale(softmax_scale: float | None, head_dim: int) -> float:
    return max(head_dim, 1) ** -0.5 if softmax_scale is None else softmax_scale


def _extend(
    op: Attention, sizes: Sizes, sinks: Input | None, k_scale: Input | None, v_scale: Input | None
) -> Attention:
    """Add what `infinishim.canonical` takes and upstream's contract does not."""
    sizes.match(sinks, "heads")
    op.sinks, op.any_head_sizes = sinks, True
    op.k_scale, op.v_scale = scales_of(op.k, op.v, k_scale, v_scale)
    return op


def _checked(op: Attention) -> Attention:
    expect(0 <= op.softcap < float("inf"), "softcap", op.softcap, "a finite number, 0 for none")
    return within(contract_limits, validated(op))


def flash_attn_with_kvcache(
    q: Input,
    k_cache: AppendedTo,
    v_cache: AppendedTo,
    k: Appended | None,
    v: Appended | None,
    rotary_cos: Input | None,
    rotary_sin: Input | None,
    cache_seqlens: Input | None,
    uniform_seqlen: int | None,
    cache_batch_idx: Input | None,
    cache_leftpad: Input | None,
    block_table: Input | None,
    alibi_slopes: Input | None,
    softmax_scale: float | None,
    causal: bool,
    window_size: Ints,
    softcap: float,
    rotary_interleaved: bool,
    num_splits: int,
    out: Output,
    softmax_lse: Output | None,
    sinks: Input | None = None,
    k_scale: Input | None = None,
    v_scale: Input | None = None,
    extended: bool = False,
) -> Attention:
    """`uniform_seqlen` is the caller's `cache_seqlens` when that is an int."""
    sizes = Sizes()
    tokens = "rows positions" if block_table is None else "blocks block_size"
    sizes.match(q, "batch queries heads head_dim")
    sizes.match(k_cache, f"{tokens} kv_heads head_dim")
    sizes.match(v_cache, f"{tokens} kv_heads value_dim")
    sizes.match(block_table, "batch table_width")
    for vector in (cache_seqlens, cache_batch_idx, cache_leftpad):
        sizes.match(vector, "batch")
    sizes.match(out, "batch queries heads value_dim")
    sizes.match(softmax_lse, "batch heads queries")
    match_slopes(sizes, alibi_slopes)
    if block_table is not None:
        expect(cache_batch_idx is None, "cache_batch_idx", "given with block_table", "one or the other")
    elif cache_batch_idx is None and sizes["rows"] < sizes["batch"]:
        raise InvalidCallError(f"k_cache has {sizes['rows']} rows; needs one for each of {sizes['batch']} sequences")

    expect_together(k=k, v=v)
    expect_together(rotary_cos=rotary_cos, rotary_sin=rotary_sin)
    sizes.match(k, "batch new_tokens kv_heads head_dim")
    sizes.match(v, "batch new_tokens kv_heads value_dim")
    if k is not None:
        known = cache_seqlens is not None or uniform_seqlen is not None
        expect(known, "cache_seqlens", None, "the position at which k and v are appended")
    if rotary_cos is not None:
        expect(k is not None, "k", None, "new keys for rotary_cos to turn")
        sizes.match(rotary_cos, "angles pairs")
        sizes.match(rotary_sin, "angles pairs")
        fits = sizes["angles"] and 0 < 2 * sizes["pairs"] <= sizes["head_dim"]
        expect(fits, "the shape of rotary_cos", rotary_cos.shape, f"rows of 1 to {sizes['head_dim'] // 2} angles")
    expect(num_splits >= 0, "num_splits", num_splits, "at least 0")

    left, right = _window(causal, window_size)
    op = Attention(
        q, k_cache, v_cache, out, _scale(softmax_scale, sizes["head_dim"]), table=block_table,
        kv_lens=cache_seqlens, window_left=left, window_right=right, softcap=softcap, alibi=alibi_slopes,
        lse=softmax_lse, batch_idx=cache_batch_idx, leftpad=cache_leftpad, k_new=k, v_new=v, cos=rotary_cos,
        sin=rotary_sin, interleaved=rotary_interleaved, num_splits=num_splits,
    )  # fmt: skip
    op.kv_len = op.capacity
    if uniform_seqlen is not None:
        room = op.capacity - (0 if k is None else sizes["new_tokens"])
        expect(0 <= uniform_seqlen <= room, "cache_seqlens", uniform_seqlen, f"0 to {room} to fit the cache")
        op.kv_len = uniform_seqlen
    return _checked(_extend(op, sizes, sinks, k_scale, v_scale) if extended else op)


def flash_attn_varlen_func(
    q: Input,
    k: Input,
    v: Input,
    cu_seqlens_q: Input,
    cu_seqlens_k: Input,
    seqused_k: Input | None,
    alibi_slopes: Input | None,
    block_table: Input | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Ints,
    softcap: float,
    out: Output,
    softmax_lse: Output | None,
    sinks: Input | None = None,
    k_scale: Input | None = None,
    v_scale: Input | None = None,
    extended: bool = False,
) -> Attention:
    expect(dropout_p == 0, "dropout_p", dropout_p, "0, as this operator is for inference")
    sizes = Sizes()
    match_varlen(sizes, q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, out)
    sizes.match(seqused_k, "batch")
    sizes.match(softmax_lse, "heads tokens")
    match_slopes(sizes, alibi_slopes)
    left, right = _window(causal, window_size)
    op = Attention(
        q, k, v, out, _scale(softmax_scale, sizes["head_dim"]), table=block_table, kv_lens=seqused_k,
        cu_q=cu_seqlens_q, cu_k=cu_seqlens_k, window_left=left, window_right=right, softcap=softcap,
        alibi=alibi_slopes, lse=softmax_lse, max_q=max_seqlen_q, max_k=max_seqlen_k,
    )  # fmt: skip
    return _checked(_extend(op, sizes, sinks, k_scale, v_scale) if extended else op)


def reshape_and_cache_flash(
    key: Input,
    value: Input,
    slot_mapping: Input,
    k_scale: Input,
    v_scale: Input,
    kv_cache_dtype: str,
    key_cache: Written,
    value_cache: Written,
    extended: bool = False,
) -> CacheWrite:
    kinds = ("auto", *_CACHE_DTYPES) if extended else ("auto",)
    expect(kv_cache_dtype in kinds, "kv_cache_dtype", repr(kv_cache_dtype), either([f'"{kind}"' for kind in kinds]))
    needed = _CACHE_DTYPES.get(kv_cache_dtype, key.dtype)
    if extended:
        expect(key_cache.dtype == needed, key_cache.name, key_cache.dtype, f'{needed} for "{kv_cache_dtype}"')
    sizes = Sizes()
    sizes.match(key, "tokens kv_heads head_dim")
    sizes.match(value, "tokens kv_heads value_dim")
    sizes.match(slot_mapping, "slots")
    sizes.match(key_cache, "blocks block_size kv_heads head_dim")
    sizes.match(value_cache, "blocks block_size kv_heads value_dim")
    for scale in (k_scale, v_scale):
        expect_scale(scale, sizes["kv_heads"])
    scales = (None, None) if kv_cache_dtype == "auto" else scales_of(key_cache, value_cache, k_scale, v_scale)
    op = cache_write(key, value, slot_mapping, key_cache, value_cache, scales)
    op.any_head_sizes = extended
    return within(write_contract_limits, op)
