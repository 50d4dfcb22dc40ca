"""What a model's class makes of its config: its own names for sizes, and its defaults. Needs no torch.

`model_types.jsonl` has a line for each known `model_type`. Its fields speak of sizes by their usual names:

    names      the class's own name for a size
    defaults   what the class takes for a size that the config leaves out
    ignores    sizes that the class does not read under their usual name
    needs      keys without which the class works the layers out in a way of its own
    refused    the key that stands for a cache that cannot be planned
"""

import functools
import json
import re
from collections.abc import Iterator
from importlib import resources
from typing import Any

from infinishim.cache.config import Config, language_model, size

_UNSUPPORTED = {
    "another kind of recurrent layer": (
        "mamba_d_state", "ssm_state_size", "state_size", "linear_attn_config", "attn_type_list", "conv_L_cache",
        "lru_width", "mixer_types",
    ),
    "layers that share or vary their keys and values": (
        "num_kv_shared_layers", "global_head_dim", "per_layer_config", "kv_source_layers",
    ),
    "its own way to count key and value heads": ("multi_query", "num_kv_heads", "multi_query_group_num"),
    "cross-attention": ("is_encoder_decoder", "add_cross_attention", "cross_attention_layers"),
}  # fmt: skip

_RARELY_READ = frozenset(("v_head_dim", "kv_channels"))
"""A known class reads these only if its line mentions them."""

# For a model type that has no line: the keys that may shape its cache, less those that are read or cannot.
_TELLING = re.compile(
    r"kv|key_value|head|mamba|ssm|conv|linear|lightning|recurr|mixer|hybrid|swa_|cross_att|(^|_)(index|indexer|cla)_"
    r"|use_cla|loop|cycle|ut_steps|prompt_length|block_(config|type)|(attn|attention|block)s?_(layer|pattern)"
    r"|layer.*_(pattern|type|ind|ids|idx|period|offset|freq|shar)|shar.*_(layer|att)"
)
_HARMLESS = re.compile(
    r"(num_attention_heads|num_key_value_heads|(v_|qk_|qk_nope_|qk_rope_)?head_dim|kv_channels|kv_lora_rank"
    r"|kv_cache_dtype|layer_types|linear_(num_(key|value)_heads|(key|value)_head_dim|conv_kernel_dim)|mamba_ssm_dtype)$"
    r"|.*(moe|mlp|ffn|expert|intermediate|rope|norm|bias|drop|clip|lm_head|mtp|token_id|quantiz|vision|audio)"
)


@functools.cache
def _known() -> dict[str, dict[str, Any]]:
    lines = resources.files("infinishim.cache").joinpath("model_types.jsonl").read_text("utf-8").splitlines()
    return {entry["model_type"]: entry for entry in map(json.loads, lines)}


def in_usual_terms(whole: Config) -> Config:
    """The decoder's config as its class reads it, under the usual names. Raises `ValueError` rather than guess."""
    config = language_model(whole)
    kind = str(config.get("model_type"))
    entry = _known().get(kind)
    usual = dict(config) if entry is None else _translated(config, kind, entry)
    if usual.get("kv_lora_rank") and usual.get("use_mla") is False:
        raise _refusal("the config has kv_lora_rank, but use_mla is false")
    for feature, keys in _UNSUPPORTED.items():
        for key in filter(usual.get, keys):
            raise _refusal(f"the config has {key}, so the model has {feature}")
    if entry is None:
        for key in _unexplained(config):
            raise _refusal(f"the config has {key}, which may change the cache, and model_type {kind!r} is not known")
        # A nested config is often saved without the values that its class has by default.
        if config is not whole and config["model_type"] and not config.get("kv_lora_rank"):
            _require(config, "num_key_value_heads", kind)
    elif "refused" in entry:
        raise _refusal(f"model_type is {kind!r}, whose cache depends on {entry['refused']}")
    return usual


def _refusal(seen: str) -> ValueError:
    return ValueError(f"{seen}; needs ordinary attention, latent attention or gated delta layers")


def _require(config: Config, key: str, kind: str) -> None:
    if config.get(key) is None:
        raise ValueError(
            f"the config has no {key}; needs it for a {kind} model: add it, or pass AutoConfig's to_dict()"
        )


def _translated(config: Config, kind: str, entry: Config) -> dict[str, Any]:
    for key in entry.get("needs", ()):
        _require(config, key, kind)
    if config.get("kv_lora_rank") and "kv_lora_rank" not in entry.get("needs", ()) and "refused" not in entry:
        raise _refusal(f"the config has kv_lora_rank, which a {kind} model does not read")
    ignored = {*entry.get("ignores", ()), *_RARELY_READ.difference(entry.get("defaults", ()))}
    usual = {key: value for key, value in config.items() if key not in ignored}
    for name, own in entry.get("names", {}).items():
        if config.get(own) is not None:
            value = size(config, own)
            if size(usual, name, value) != value:
                raise ValueError(f"the config's {own} is {value} and its {name} is {usual[name]}; needs them equal")
            usual[name] = value
        usual.pop(own, None)
    usual = entry.get("defaults", {}) | usual
    if kind in ("falcon", "gpt_bigcode"):
        if config.get("new_decoder_architecture"):
            raise _refusal("the config has new_decoder_architecture, whose heads engines store in different ways")
        usual.pop("num_kv_heads", None)
        usual["num_key_value_heads"] = 1 if usual.pop("multi_query", True) else None
    attention = config.get("attn_config")
    if isinstance(attention, dict) and attention.get("attn_type", "multihead_attention") != "multihead_attention":
        raise _refusal(f"the config's attn_config.attn_type is {attention['attn_type']!r}")
    if kind == "chatglm" and config.get("multi_query_attention") is False:
        raise _refusal("the config's multi_query_attention is false, which engines read in different ways")
    return usual


def _unexplained(config: Config) -> Iterator[str]:
    for key, value in config.items():
        by_layer = isinstance(value, list) and len(value) == config.get("num_hidden_layers")
        varies = by_layer and any(each != value[0] for each in value)
        if key == "num_layers" and value not in (None, config.get("num_hidden_layers")):
            yield key
        if value and (varies or _TELLING.search(str(key))) and not _HARMLESS.match(str(key)):
            yield key
