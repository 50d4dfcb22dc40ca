"""A fixer for each legacy operator whose replacement takes other arguments."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import replace

from infinishim.audit.codemod.fixer import HELPER, UNKNOWN, Arg, Canonical, decline, default, fixer
from infinishim.audit.codemod.helpers import CACHE_SEQLENS, DENSE_SLOTS, RANDOM_SAMPLE
from infinishim.core.call import Call
from infinishim.core.reasons import Reason

RENAMED = frozenset(
    f"infini.ops.{stem}_infinilm"
    for stem in ("relu", "sigmoid", "silu_and_mul", "softmax", "scaled_softmax", "causal_softmax")
)
"""These need no fixer, as only their name changes."""

_HELPER = Arg(HELPER)
_NONE = default("None")
_ONE = default("1.0")
_HALVES = default("GPT_NEOX")
# `.contiguous()` would keep the stride of an axis of size 1, which upstream asserts on.
_PACKED = ".clone(memory_format=torch.contiguous_format)"
_CAUSAL = {"causal": True, "window_size": (-1, -1), "softcap": 0.0}
_KVCACHE = {**_CAUSAL, "rotary_interleaved": True, "num_splits": 0, "return_softmax_lse": False}
# Where upstream also builds its ATen backend, that one is the default, and it takes no block table.
_VARLEN = {"dropout_p": 0.0, **_CAUSAL, "deterministic": False, "return_attn_probs": False, "implementation_index": 16}


def _token_major(cache: Arg) -> str:
    return f"{cache}.permute([0, 2, 1, 3])"  # a list, which an infinicore.Tensor takes too


@fixer("infini.ops.paged_attention_infinilm")
def paged_attention(
    *, q: Arg, k_cache: Arg, v_cache: Arg, block_tables: Arg, seq_lens: Arg, alibi_slopes: Arg = _NONE, scale: Arg,
    out: Arg,
) -> Canonical:  # fmt: skip
    arguments = {
        "q": f"{q}.unsqueeze(1)", "k_cache": _token_major(k_cache), "v_cache": _token_major(v_cache),
        "block_table": block_tables,
        "cache_seqlens": f"{_HELPER}({seq_lens}, {block_tables}.shape[1] * {k_cache}.shape[2])",
        **_slopes(alibi_slopes), "softmax_scale": scale, "out": f"{out}.unsqueeze(1)", **_KVCACHE,
    }  # fmt: skip
    note = (
        "lengths in a torch tensor are clamped to the block table on each call, as the legacy kernel clamped them; "
        "if they always fit, drop the capacity and save that kernel"
    )
    return Canonical(arguments, 3, helper=CACHE_SEQLENS, reads_early=True, launches=True, note=note)


def _slopes(alibi_slopes: Arg) -> dict[str, Arg]:
    return {} if alibi_slopes.value is None else {"alibi_slopes": alibi_slopes}


@fixer("infini.ops.paged_attention_prefill_infinilm")
def paged_attention_prefill(
    *, q: Arg, k_cache: Arg, v_cache: Arg, block_tables: Arg, seq_lens: Arg, cum_seq_lens_q: Arg,
    alibi_slopes: Arg = _NONE, scale: Arg, out: Arg,
) -> Canonical:  # fmt: skip
    arguments = {
        "q": q, "k": _token_major(k_cache), "v": _token_major(v_cache), "block_table": block_tables,
        "cu_seqlens_k": f"torch.nn.functional.pad({seq_lens}.cumsum(0, dtype=torch.int32), (1, 0))",
        "cu_seqlens_q": cum_seq_lens_q, "max_seqlen_q": f"{q}.shape[0]",
        "max_seqlen_k": f"{block_tables}.shape[1] * {k_cache}.shape[2]", **_slopes(alibi_slopes),
        "softmax_scale": scale, "out": out, **_VARLEN,
    }  # fmt: skip
    note = "cu_seqlens_k is summed on each call; every layer of a step could share it"
    return Canonical(arguments, positional=3, reads_early=True, uses_torch=True, note=note)


@fixer("infini.ops.paged_caching_infinilm")
def paged_caching(*, k: Arg, v: Arg, slot_mapping: Arg, k_cache: Arg, v_cache: Arg) -> Canonical:
    scale = Arg("unused_scale")
    device = next((each for each in (k, v, slot_mapping, k_cache, v_cache) if each.is_inert), k)
    arguments = {
        "key": k, "value": v, "slot_mapping": slot_mapping, "k_scale": scale, "v_scale": scale,
        "kv_cache_dtype": '"auto"', "key_cache": _token_major(k_cache), "value_cache": _token_major(v_cache),
    }  # fmt: skip
    made = {scale.name: f"{device}.new_empty(1, dtype=torch.float32)"}
    return Canonical(arguments, positional=3, made=made, trivial=(scale.name,), uses_torch=True)


def _dense_layout(call: Call) -> Iterator[Reason]:
    k, v, _, *caches = call.tensors
    if k.shape[3] != v.shape[3]:
        yield Reason("value-dim", f"values have size {v.shape[3]}; needs the keys' {k.shape[3]}", "pad the values")
    if k.dtype == "float64":
        yield Reason("dtype", "k is float64; needs float16, bfloat16 or float32", "cache in float32")
    for cache in caches:
        if not cache.last_is_dense:
            message = f"{cache.name} has strides {cache.strides}; needs a last stride of 1"
            yield Reason("last-stride", message, "allocate the cache with the head's elements side by side")


@fixer("infini.ops.kv_caching_infinilm", ("no-replacement",), _dense_layout)
def kv_caching(*, k: Arg, v: Arg, past_kv_lengths: Arg, k_cache: Arg, v_cache: Arg, seen: Sequence[Call]) -> Canonical:
    is_dense = all(spec.last_is_dense for call in seen for spec in call.tensors[:2])
    rows = ".transpose(1, 2).flatten(0, 1)" + ("" if is_dense else ".contiguous()")
    slots = f"{_HELPER}({past_kv_lengths}, {k}.shape[2], {k_cache}.shape[2])"
    call = paged_caching(k=k, v=v, slot_mapping=past_kv_lengths, k_cache=k_cache, v_cache=v_cache)
    arguments = {**call.arguments, "key": f"{k}{rows}", "value": f"{v}{rows}", "slot_mapping": slots}
    note = "each call computes the slots, which layers could share, and copies k and v if they hold several tokens"
    return replace(call, arguments=arguments, helper=DENSE_SLOTS, reads_early=True, note=note)


_ROTARY_MENDS = ("rotary-tables", "in-place", "index-dtype", "shared-positions")


def _rotary_tables(call: Call) -> Iterator[Reason]:
    for table in call.tensors[2:4]:
        if table.dtype == "float64":
            yield Reason("dtype", f"{table.name} is float64; needs at most float32", "build the tables in float32")


def _turns_in_place(call: Call) -> bool:
    """Whether the canonical kernel can step through the input as it lies."""
    x = call.tensors[0]
    return x.last_is_dense and (x.ndim == 3 or x.strides[0] == x.shape[1] * x.strides[1])


def _has_canonical_positions(call: Call) -> bool:
    x, positions, *_ = call.tensors
    is_shared = x.ndim == 4 and x.shape[0] == 1  # which a batch of one does not show
    fits = positions.dtype == "int64" and positions.shape == x.shape[:-2] and positions.is_strictly_contiguous
    return fits and not is_shared


def _is_same(x: Arg, out: Arg) -> bool:
    return isinstance(x.node, ast.Name) and isinstance(out.node, ast.Name) and x.node.id == out.node.id


def _rotate(x: Arg, pos_ids: Arg, sin: Arg, cos: Arg, halves: object, out: Arg, seen: Sequence[Call]) -> Canonical:
    """Into a copy unless `out` is `x`, so that a call that fails leaves `out` as it was."""
    in_place = _is_same(x, out) and all(map(_turns_in_place, seen))
    query = out if in_place else Arg("rotated")
    positions = f"{pos_ids}.long().squeeze(0).expand({query}.shape[:-2]){_PACKED}"
    # On a CPU, autocast refuses to join tables of the other half precision.
    is_half = any(table.itemsize == 2 and table.device == "cpu" for call in seen for table in call.tensors[2:4])
    tables = f"{cos}.float(), {sin}.float()" if is_half else f"{cos}, {sin}"
    arguments = {
        "positions": pos_ids if all(map(_has_canonical_positions, seen)) else positions, "query": query, "key": None,
        "cos_sin_cache": f"torch.cat([{tables}], dim=-1)", "head_size": f"{query}.shape[-1]", "is_neox": halves,
    }  # fmt: skip
    note = "both tables are copied on each call; join them once, where they are built"
    call = Canonical(arguments, 2, reads_early=True, uses_torch=True, note=note)
    if in_place:
        return call
    made = {query.name: f"{x}.detach(){_PACKED}"}
    if out.value is None:
        return replace(call, made=made)
    note += "; the input is rotated in a copy, which a call that works in place does not need"
    return replace(call, made=made, after=(f"{out}.detach().copy_({query})",), note=note)


@fixer("infini.ops.rotary_embedding_infinilm", _ROTARY_MENDS, _rotary_tables)
def rotary_embedding(
    *, input: Arg, pos_ids: Arg, sin_table: Arg, cos_table: Arg, is_neox: Arg, out: Arg, seen: Sequence[Call]
) -> Canonical:
    halves = f"not {is_neox}" if is_neox.value is UNKNOWN else not is_neox.value
    return _rotate(input, pos_ids, sin_table, cos_table, halves, out, seen)


@fixer("infini.ops.random_sample_infinilm", takes_any_layout=True)
def random_sample(*, logits: Arg, random_val: Arg, topp: Arg, topk: Arg, temperature: Arg, out: Arg) -> Canonical:
    arguments = {"logits": logits, "random_val": random_val, "topp": topp, "topk": topk, "temperature": temperature}
    note = (
        "random_val now seeds the draw, so a run still repeats. The same tokens can be drawn, but the one at which "
        "top-p is reached keeps its whole probability. Greedy calls pick as before"
    )
    if out.node:
        arguments["out"] = out
    return Canonical(arguments, helper=RANDOM_SAMPLE, through_helper=True, returns=True, uses_torch=True, note=note)


@fixer("infini.ops.top_k_top_p_sample_infinilm")
def top_k_top_p_sample(*, logits: Arg, k: Arg = _NONE, p: Arg = _NONE, seed: Arg, offset: Arg, out: Arg) -> Canonical:
    if k.value is None or p.value is None:
        raise decline("missing-filter", "k or p is None; needs both", "pass the vocabulary size as k, or 1.0 as p")
    if isinstance(offset.value, int) and offset.value >= 2**63:
        raise decline("signature", "offset is 2**63 or more; needs to fit int64", "pass a smaller offset")
    fits = isinstance(seed.value, int) and seed.value < 2**63
    by_row = f".flatten().expand({logits}.shape[0]).contiguous()"
    arguments = {
        "logits": logits, "top_k": f"{k}{by_row}", "top_p": f"{p}{by_row}",
        "filter_apply_order": '"top_k_first"', "deterministic": True, "check_nan": False,
        "seed": seed if fits else f"(int({seed}) + 2**63) % 2**64 - 2**63", "offset": offset, "out": out,
    }  # fmt: skip
    note = "" if fits else "the seed is wrapped into int64, which one below 2**63 does not need"
    return Canonical(arguments, positional=3, reads_early=True, uses_torch=True, note=note)


@fixer("infini.ops.topksoftmax_infinilm")
def topksoftmax(*, input: Arg, topk: Arg, norm: Arg, values: Arg, indices: Arg) -> Canonical:
    shape = f"{indices}.shape" if topk.value is not UNKNOWN else f"({indices}.shape[0], {topk})"
    arguments = {
        "gating_output": input, "renormalize": norm, "topk_weights": values, "topk_indices": indices,
        "token_expert_indices": f"{indices}.new_empty({shape})",
    }  # fmt: skip
    return Canonical(arguments, positional=1, uses_torch=True)


@fixer("infini.ops.gelu_infinilm")
def gelu(*, input: Arg, approximate: Arg, out: Arg) -> Canonical:
    if approximate.value not in (UNKNOWN, "", "none"):
        raise decline("signature", f'approximate is {approximate.value!r}; needs "none" or ""', "correct the call")
    exact = f'{approximate} or "none"' if approximate.value is UNKNOWN else approximate.value and approximate
    arguments = {"input": input, "approximate": exact or '"none"', "out": out}
    if approximate.value is UNKNOWN:
        return Canonical(arguments, forgives=True, note='gelu takes "tanh", which the legacy operator refused')
    return Canonical(arguments, fails_alike=True)


@fixer("infini.ops.gelutanh_infinilm")
def gelutanh(*, input: Arg, out: Arg) -> Canonical:
    return Canonical({"input": input, "approximate": '"tanh"', "out": out}, fails_alike=True)


@fixer("infini.ops.rearrange_infinilm")
def rearrange(*, input: Arg, out: Arg) -> Canonical:
    arguments = {"src": input, "non_blocking": False, "out": out}
    return Canonical(arguments, forgives=True, note="copy broadcasts an input that rearrange refused")


@fixer("infini.ops.zeros_infinilm")
def zeros(*, input: Arg, out: Arg) -> Canonical:
    return Canonical({"input": input, "value": 0.0, "out": out})


@fixer("infini.ops.conv_infinilm")
def conv(
    *, input: Arg, weight: Arg, bias: Arg = _NONE, padding: Arg, stride: Arg, dilation: Arg, groups: Arg, out: Arg
) -> Canonical:
    lists = (padding, stride, dilation)
    known = next((each.value for each in lists if isinstance(each.value, list | tuple)), None)
    named = next((each for each in lists if each.is_inert), padding)
    arguments = {
        "input": input, "weight": weight, "bias": bias, "padding": padding, "stride": stride, "dilation": dilation,
        "transposed": False, "output_padding": [0] * len(known) if known else f"[0] * len({named})",
        "groups": groups, "out": out,
    }  # fmt: skip
    return Canonical(arguments, positional=3)


def _output(like: Arg, out: Arg) -> tuple[Arg, dict[str, str]]:
    """An entry point's `out`, and how to make it if the call gives none. No ledger shows whether one did."""
    new = f"{like}.new_empty({like}.shape)"
    return Arg("result"), {"result": new if out.value is None else f"{new} if {out} is None else {out}"}


def _returning(call: Canonical, out: Arg, made: dict[str, str]) -> Canonical:
    return replace(call, made={**made, **call.made}, result=str(out), uses_torch=True)


@fixer("infinicore.paged_attention")
def core_paged_attention(
    *, q: Arg, k_cache: Arg, v_cache: Arg, block_tables: Arg, cache_lens: Arg, alibi_slopes: Arg = _NONE,
    scale: Arg = _ONE, out: Arg = _NONE,
) -> Canonical:  # fmt: skip
    out, made = _output(q, out)
    call = paged_attention(
        q=q, k_cache=k_cache, v_cache=v_cache, block_tables=block_tables, seq_lens=cache_lens,
        alibi_slopes=alibi_slopes, scale=scale, out=out,
    )  # fmt: skip
    return _returning(call, out, made)


@fixer("infinicore.paged_attention_prefill")
def core_paged_attention_prefill(
    *, q: Arg, k_cache: Arg, v_cache: Arg, block_tables: Arg, history_lens: Arg, cu_seqlens_q: Arg,
    alibi_slopes: Arg = _NONE, scale: Arg = _ONE, out: Arg = _NONE,
) -> Canonical:  # fmt: skip
    out, made = _output(q, out)
    call = paged_attention_prefill(
        q=q, k_cache=k_cache, v_cache=v_cache, block_tables=block_tables, seq_lens=history_lens,
        cum_seq_lens_q=cu_seqlens_q, alibi_slopes=alibi_slopes, scale=scale, out=out,
    )  # fmt: skip
    return _returning(call, out, made)


@fixer("infinicore.paged_caching")
def core_paged_caching(*, k_cache: Arg, v_cache: Arg, k: Arg, v: Arg, slot_mapping: Arg) -> Canonical:
    call = paged_caching(k=k, v=v, slot_mapping=slot_mapping, k_cache=k_cache, v_cache=v_cache)
    return replace(call, result=f"{k_cache}, {v_cache}")


@fixer("infinicore.kv_caching", ("no-replacement",), _dense_layout)
def core_kv_caching(
    *, k_cache: Arg, v_cache: Arg, k: Arg, v: Arg, past_kv_lengths: Arg, seen: Sequence[Call]
) -> Canonical:
    call = kv_caching(k=k, v=v, past_kv_lengths=past_kv_lengths, k_cache=k_cache, v_cache=v_cache, seen=seen)
    return replace(call, result=f"{k_cache}, {v_cache}")


@fixer("infinicore.nn.functional.random_sample", takes_any_layout=True)
def core_random_sample(
    *, logits: Arg, random_val: Arg, topp: Arg, topk: Arg, temperature: Arg, out: Arg = _NONE
) -> Canonical:
    call = random_sample(logits=logits, random_val=random_val, topp=topp, topk=topk, temperature=temperature, out=out)
    return replace(call, returns=False)


@fixer("infinicore.mha_kvcache")
def mha_kvcache(
    *, q: Arg, k_cache: Arg, v_cache: Arg, seqlens_k: Arg, block_table: Arg, alibi_slopes: Arg = _NONE,
    scale: Arg = _ONE, out: Arg = _NONE,
) -> Canonical:  # fmt: skip
    out, made = _output(q, out)
    arguments = {
        "q": q, "k_cache": k_cache, "v_cache": v_cache, "cache_seqlens": f"{_HELPER}({seqlens_k})",
        "block_table": block_table, **_slopes(alibi_slopes), "softmax_scale": scale, "out": out, **_KVCACHE,
    }  # fmt: skip
    return _returning(Canonical(arguments, positional=3, helper=CACHE_SEQLENS), out, made)


@fixer("infinicore.mha_varlen")
def mha_varlen(
    *, q: Arg, k: Arg, v: Arg, cum_seqlens_q: Arg, cum_seqlens_k: Arg, block_table: Arg, max_seqlen_q: Arg,
    max_seqlen_k: Arg, alibi_slopes: Arg = _NONE, scale: Arg = _ONE, out: Arg = _NONE,
) -> Canonical:  # fmt: skip
    out, made = _output(q, out)
    arguments = {
        "q": q, "k": k, "v": v, "cu_seqlens_q": cum_seqlens_q, "cu_seqlens_k": cum_seqlens_k,
        "block_table": block_table, "max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k,
        **_slopes(alibi_slopes), "softmax_scale": scale, "out": out, **_VARLEN,
    }  # fmt: skip
    return _returning(Canonical(arguments, positional=5), out, made)


@fixer("infinicore.nn.functional.rope", _ROTARY_MENDS, _rotary_tables)
def rope(
    *, x: Arg, pos_ids: Arg, sin_table: Arg, cos_table: Arg, algo: Arg = _HALVES, out: Arg = _NONE, seen: Sequence[Call]
) -> Canonical:
    name = algo.default or getattr(algo.node, "attr", None)
    if name not in ("GPT_J", "GPT_NEOX"):
        raise decline("rope-algo", "algo is computed; needs to be spelled RopeAlgo.GPT_J or RopeAlgo.GPT_NEOX")
    result, made = (out, {}) if out.value is None or _is_same(x, out) else _output(x, out)
    call = _rotate(x, pos_ids, sin_table, cos_table, name == "GPT_NEOX", result, seen)
    returned = Arg("rotated") if out.value is None else result
    return replace(call, made={**made, **call.made}, resolved=("algo",), result=str(returned))
