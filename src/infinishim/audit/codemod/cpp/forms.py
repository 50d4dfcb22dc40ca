"""The canonical C++ call for each legacy operator.

InfiniOps instantiates `Call` for one list of types, so every argument is given, and with exactly its type.
In a form, `$name` is an argument of the legacy call, `@name` is a helper, and `#` is the namespace `infini::ops::`.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

SLOT = re.compile(r"\$(\w+)")

TENSOR = "#Tensor"
MAYBE = "std::optional<#Tensor>"
INTS = "std::vector<int64_t>"

TYPES = {
    "handle": "#Handle", "config": "#Config", "alibi_slopes": MAYBE, "bias": MAYBE, "top_k": MAYBE, "top_p": MAYBE,
    "dtype": "std::optional<#DataType>", "approximate": "std::string", "padding": INTS, "stride": INTS,
    "dilation": INTS, "dim": "int64_t", "groups": "int64_t", "topk": "int64_t", "seed": "uint64_t",
    "offset": "uint64_t", "norm": "bool", "is_neox": "bool", "scale": "float", "factor": "double",
    "random_val": "float", "topp": "float", "temperature": "float",
}  # fmt: skip
"""Of the legacy operators' parameters. Any other is a tensor."""


class Form(NamedTuple):
    parameters: str
    """The legacy operator's, after the handle and the config."""
    arguments: tuple[str, ...] = ()
    """The canonical operator's. If there are none, only the name changes."""
    config: str = "$config"
    given: Mapping[str, str] = {}
    """What someone must supply by hand, for `$name` to stand for."""
    needs: str = ""
    """Of the tensors, beyond what the legacy operator needs."""

    @property
    def templates(self) -> tuple[str, ...]:
        return "$handle", self.config, *(self.arguments or (f"${name}" for name in self.parameters.split()))


_NONE = f"{MAYBE}{{}}"
_CACHES = ("@token_major($k_cache)", "@token_major($v_cache)")
_CAUSAL = ("std::optional<double>{$scale}", "true", f"{INTS}{{-1, -1}}", "0.0")
_AUTO = ("@unread_scale($k_cache)", "@unread_scale($k_cache)", 'std::string{"auto"}', *_CACHES)
_TOP_K_FIRST = (_NONE, 'std::string{"top_k_first"}', "true", "false")
_SEEDS = tuple(f"std::optional<int64_t>{{static_cast<int64_t>(${name})}}" for name in ("seed", "offset"))
FLASH_LAYOUT = "float16 or bfloat16, pages of a multiple of 256 tokens, and contiguous int32 indices"
KEY_OFFSETS = "0 and then the running sum of $seq_lens, in int32"

FORMS = {
    **dict.fromkeys(("relu", "sigmoid", "silu_and_mul", "causal_softmax"), Form("input out")),
    "softmax": Form("input dim dtype out"),
    "scaled_softmax": Form("input factor out"),
    "gelu": Form(
        "input approximate out", ("$input", '$approximate.empty() ? std::string{"none"} : $approximate', "$out")
    ),
    "gelutanh": Form("input out", ("$input", 'std::string{"tanh"}', "$out")),
    "rearrange": Form("input out", ("$input", "false", "$out")),
    "zeros": Form("input out", ("$input", "0.0", "$out")),
    "conv": Form(
        "input weight bias padding stride dilation groups out",
        (
            "$input", "$weight", "$bias", "$stride", "$padding", "$dilation", "false", f"{INTS}($padding.size(), 0)",
            "$groups", "$out",
        ),
    ),
    "paged_caching": Form("k v slot_mapping k_cache v_cache", ("$k", "$v", "$slot_mapping", *_AUTO)),
    "topksoftmax": Form(
        "input topk norm values indices",
        ("$input", _NONE, _NONE, "$norm", "$values", "$indices", "$token_expert_indices"),
        given={"token_expert_indices": "a new int32 tensor of the shape of $indices, which is written and never read"},
        needs="contiguous tensors, and no float64",
    ),
    "paged_attention": Form(
        "q k_cache v_cache block_tables seq_lens alibi_slopes scale out",
        (
            "@one_token($q)", *_CACHES, _NONE, _NONE, _NONE, _NONE, f"{MAYBE}{{$seq_lens}}", _NONE, _NONE,
            f"{MAYBE}{{$block_tables}}", "$alibi_slopes", *_CAUSAL, "true", "int64_t{0}", "false", "@one_token($out)",
            _NONE,
        ),
        "@flash_config($config)",
        needs=FLASH_LAYOUT,
    ),
    "paged_attention_prefill": Form(
        "q k_cache v_cache block_tables seq_lens cum_seq_lens_q alibi_slopes scale out",
        (
            "$q", *_CACHES, "$cum_seq_lens_q", "$cu_seqlens_k", "$alibi_slopes", f"{MAYBE}{{$block_tables}}",
            "static_cast<int64_t>($q.size(0))", "static_cast<int64_t>($block_tables.size(1) * $k_cache.size(2))",
            "0.0", *_CAUSAL, "false", "false", "$out", _NONE, _NONE,
        ),
        "@flash_config($config)",
        {"cu_seqlens_k": f"a tensor of {KEY_OFFSETS}; every layer of a step can share it"},
        f"{FLASH_LAYOUT}; InfiniOps 1c865aea or later",
    ),
    "rotary_embedding": Form(
        "input pos_ids sin_table cos_table is_neox out",
        (
            "$pos_ids", "$out", _NONE, "$cos_sin", "static_cast<int64_t>($out.size(-1))", "!$is_neox", "int64_t{0}",
            "false",
        ),
        given={"cos_sin": "a tensor whose rows are those of $cos_table and then of $sin_table, joined once"},
        needs="contiguous int64 positions, one for each token",
    ),
    "top_k_top_p_sample": Form(
        "logits top_k top_p seed offset out",
        ("$logits", "$row_k", "$row_p", *_TOP_K_FIRST, *_SEEDS, "$out"),
        given={
            "row_k": "a contiguous tensor of $top_k for every row, or of the vocabulary's size if there is none",
            "row_p": "a contiguous tensor of $top_p for every row, or of 1.0 if there is none",
        },
    ),
    "kv_caching": Form(
        "k v past_kv_lengths k_cache v_cache",
        ("$k_rows", "$v_rows", "$slots", *_AUTO),
        given={
            "k_rows": "$k as a tensor (sequences * tokens, heads, size)",
            "v_rows": "$v likewise",
            "slots": "an int64 tensor of b * the cache's length + $past_kv_lengths[b] + t, for token t of sequence b",
        },
    ),
    "random_sample": Form(
        "logits random_val topp topk temperature out",
        ("$scaled_logits", "$row_k", "$row_p", *_TOP_K_FIRST, "$draw", "std::optional<int64_t>{0}", "$token"),
        given={
            "scaled_logits": "$logits divided by $temperature, as a tensor (1, vocabulary)",
            "row_k": "an int32 tensor (1) of $topk, or of 1 for greedy sampling",
            "row_p": "a float32 tensor (1) of $topp, which is now a share of the top k and not of the vocabulary",
            "draw": "a std::optional<int64_t> with a new seed for each call; it replaces $random_val, so tokens differ",
            "token": "an int32 tensor (1) that takes the place of $out",
        },
    ),
}  # fmt: skip
"""By the legacy operator's name, less `_infinilm`."""

HEADERS = {"std::optional": "optional", "std::string": "string", "std::vector": "vector"}
"""The standard header of each type that forms spell."""

_INTEGER = re.compile(r"-?\d+")
_REAL = re.compile(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?f?")


def exact(parameter: str, text: str) -> str:
    """The template for an argument: `$parameter`, unless it is a literal that would fail to link as it stands."""
    kind, slot = TYPES.get(parameter, TENSOR), f"${parameter}"
    if text in ("std::nullopt", "nullopt") and kind.startswith("std::optional"):
        return f"{kind}{{}}"
    if (text[0] == '"' and text[-1] == '"') or (kind.endswith("int64_t") and _INTEGER.fullmatch(text)):
        return f"{kind}{{{slot}}}"
    if kind in ("float", "double") and _REAL.fullmatch(text):
        written = "float" if text[-1] == "f" else "int" if _INTEGER.fullmatch(text) else "double"
        return slot if written == kind else f"{kind}{{{slot}}}"
    return slot
