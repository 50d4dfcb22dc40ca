"""A fixer for each legacy operator whose replacement takes other arguments."""

import ast
from collections.abc import Iterator
from dataclasses import replace

from infinishim.audit.codemod.fixer import UNKNOWN, Arg, Canonical, decline, default, fixer
from infinishim.core.call import Call
from infinishim.core.reasons import Reason

RENAMED = frozenset(
    f"infini.ops.{stem}_infinilm"
    for stem in ("relu", "sigmoid", "silu_and_mul", "softmax", "scaled_softmax", "causal_softmax")
)
"""These need no fixer, as only their name changes."""

_NONE = default("None")
_ONE = default("1.0")
_HALVES = default("GPT_NEOX")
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
        "block_table": block_tables, "cache_seqlens": seq_lens, **_slopes(alibi_slopes), "softmax_scale": scale,
        "out": f"{out}.unsqueeze(1)", **_KVCACHE,
    }  # fmt: skip
    return Canonical(arguments, positional=3)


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
    return Canonical(arguments, positional=3, computed="cu_seqlens_k", uses_torch=True, note=note)


@fixer("infini.ops.paged_caching_infinilm")
def paged_caching(*, k: Arg, v: Arg, slot_mapping: Arg, k_cache: Arg, v_cache: Arg) -> Canonical:
    scale = Arg("unused_scale")
    device = next((each for each in (k, v, slot_mapping, k_cache, v_cache) if each.is_inert), k)
    arguments = {
        "key": k, "value": v, "slot_mapping": slot_mapping, "k_scale": scale, "v_scale": scale,
        "kv_cache_dtype": '"auto"', "key_cache": _token_major(k_cache), "value_cache": _token_major(v_cache),
    }  # fmt: skip
    made = {scale.name: f"{device}.new_empty(1, dtype=torch.float32)"}
    return Canonical(arguments, positional=3, made=made, uses_torch=True)


def _rotary_layout(call: Call) -> Iterator[Reason]:
    _, positions, _, _, out = call.tensors
    if positions.shape != out.shape[:-2] or not positions.is_contiguous:
        needed = f"to be contiguous, of shape {out.shape[:-2]}"
        yield Reason("positions", f"pos_ids is {positions}; needs {needed}", "reshape the positions")
    if out.ndim == 4 and out.strides[0] != out.shape[1] * out.strides[1]:
        yield Reason("token-stride", f"out has strides {out.strides}; needs one stride from token to token")


def _rotate(x: Arg, pos_ids: Arg, sin: Arg, cos: Arg, halves: object, out: Arg) -> Canonical:
    in_place = isinstance(x.node, ast.Name) and isinstance(out.node, ast.Name) and x.node.id == out.node.id
    arguments = {
        "positions": pos_ids, "query": out, "key": None, "cos_sin_cache": f"torch.cat([{cos}, {sin}], dim=-1)",
        "head_size": f"{out}.shape[-1]", "is_neox": halves,
    }  # fmt: skip
    note = "both tables are copied on each call; join them once, where they are built"
    before = () if in_place else (f"{out}.copy_({x})",)
    return Canonical(arguments, 2, before=before, computed="cos_sin_cache", uses_torch=True, note=note)


@fixer("infini.ops.rotary_embedding_infinilm", ("rotary-tables", "in-place"), _rotary_layout)
def rotary_embedding(*, input: Arg, pos_ids: Arg, sin_table: Arg, cos_table: Arg, is_neox: Arg, out: Arg) -> Canonical:
    halves = f"not {is_neox}" if is_neox.value is UNKNOWN else not is_neox.value
    return _rotate(input, pos_ids, sin_table, cos_table, halves, out)


@fixer("infini.ops.top_k_top_p_sample_infinilm")
def top_k_top_p_sample(*, logits: Arg, k: Arg = _NONE, p: Arg = _NONE, seed: Arg, offset: Arg, out: Arg) -> Canonical:
    if k.value is None or p.value is None:
        raise decline("missing-filter", "k or p is None; needs both", "pass the vocabulary size as k, or 1.0 as p")
    fits = isinstance(seed.value, int) and seed.value < 2**63
    arguments = {
        "logits": logits, "top_k": f"{k}.expand({logits}.shape[0])", "top_p": f"{p}.expand({logits}.shape[0])",
        "filter_apply_order": '"top_k_first"', "deterministic": True, "check_nan": False,
        "seed": seed if fits else f"({seed} + 2**63) % 2**64 - 2**63", "offset": offset, "out": out,
    }  # fmt: skip
    note = "" if fits else "the seed is wrapped into int64, which one below 2**63 does not need"
    return Canonical(arguments, positional=3, uses_torch=True, note=note)


@fixer("infini.ops.topksoftmax_infinilm")
def topksoftmax(*, input: Arg, topk: Arg, norm: Arg, values: Arg, indices: Arg) -> Canonical:
    shape = f"{indices}.shape" if topk.is_inert else f"({indices}.shape[0], {topk})"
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
    return Canonical({"input": input, "approximate": exact or '"none"', "out": out})


@fixer("infini.ops.gelutanh_infinilm")
def gelutanh(*, input: Arg, out: Arg) -> Canonical:
    return Canonical({"input": input, "approximate": '"tanh"', "out": out})


@fixer("infini.ops.rearrange_infinilm")
def rearrange(*, input: Arg, out: Arg) -> Canonical:
    return Canonical({"src": input, "non_blocking": False, "out": out})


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
    """An entry point's `out`, and how to make it if the call gives none."""
    if out.value is None:
        return Arg("result"), {"result": f"{like}.new_empty({like}.shape)"}
    return out, {}


def _returning(call: Canonical, out: Arg, made: dict[str, str]) -> Canonical:
    return replace(call, made=made, result=str(out), uses_torch=call.uses_torch or bool(made))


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


@fixer("infinicore.mha_kvcache")
def mha_kvcache(
    *, q: Arg, k_cache: Arg, v_cache: Arg, seqlens_k: Arg, block_table: Arg, alibi_slopes: Arg = _NONE,
    scale: Arg = _ONE, out: Arg = _NONE,
) -> Canonical:  # fmt: skip
    out, made = _output(q, out)
    arguments = {
        "q": q, "k_cache": k_cache, "v_cache": v_cache, "cache_seqlens": seqlens_k, "block_table": block_table,
        **_slopes(alibi_slopes), "softmax_scale": scale, "out": out, **_KVCACHE,
    }  # fmt: skip
    return _returning(Canonical(arguments, positional=3), out, made)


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


@fixer("infinicore.nn.functional.rope", ("rotary-tables", "in-place"), _rotary_layout)
def rope(*, x: Arg, pos_ids: Arg, sin_table: Arg, cos_table: Arg, algo: Arg = _HALVES, out: Arg = _NONE) -> Canonical:
    name = algo.default or getattr(algo.node, "attr", None)
    if name not in ("GPT_J", "GPT_NEOX"):
        raise decline("rope-algo", "algo is computed; needs to be spelled RopeAlgo.GPT_J or RopeAlgo.GPT_NEOX")
    out, made = _output(x, out)
    call = _rotate(x, pos_ids, sin_table, cos_table, name == "GPT_NEOX", out)
    return _returning(replace(call, resolved=("algo",)), out, made)
