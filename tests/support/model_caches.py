"""What a transformers model really caches, from a forward pass on the meta device."""

import json
import math
import warnings
from unittest import mock

import torch
import transformers

_TOKENS = 3
_LAYERS = 4
_SMALL = {
    "hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 3, "head_dim": 96,
    "is_decoder": True, "default_language": "en_XX", "attention_type": "original_full",
}  # fmt: skip
_UNSET = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16, 16, 16]}
_TO_RUN = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROTARY}},
    "diffllama": {"num_key_value_heads": 2},
    "helium": {"head_dim": 64},
    "hrm_text": {"num_layers_per_stack": 1, "H_cycles": 2, "L_cycles": 1, "L_bp_cycles": [1]},
    "jetmoe": {"vocab_size": 8, "intermediate_size": 8},
    "xmod": {"vocab_size": 8, "intermediate_size": 8},
}
"""What these classes need besides, or instead."""
_NEED_VALUES = ("jetmoe", "xmod")


def saved(config):
    """A config as its config.json has it."""
    return json.loads(config.to_json_string(use_diff=False))


def loaded(settings):
    return transformers.AutoConfig.for_model(**json.loads(json.dumps(settings)))


def small_settings(model_type):
    """The class's config with four layers, and sizes that differ from each other and from its defaults."""
    config = transformers.AutoConfig.for_model(model_type)
    settings = saved(config)
    text = settings.get("text_config") or settings
    decoder = config.text_config if text is not settings else config
    layers = getattr(decoder, "num_hidden_layers", None)
    changes = _SMALL | {"num_hidden_layers": _LAYERS}
    if "kv_lora_rank" in text:
        changes |= {"num_key_value_heads": 12, "kv_lora_rank": 80}
        del changes["head_dim"]
    for name, value in changes.items():
        own = decoder.attribute_map.get(name, name)
        if own in text:
            text[own] = value
    for name, value in text.items():
        if isinstance(value, list) and len(value) == layers:
            text[name] = (value[:2] + value[-2:] if layers > _LAYERS else value * _LAYERS)[:_LAYERS]
        elif value is None:
            text[name] = _UNSET.get(name)
    return settings | _TO_RUN.get(model_type, {})


def _truth(tensor):
    return False if tensor.is_meta else bool(tensor.item())


def _elements(value):
    if torch.is_tensor(value):
        return value.numel() if value.is_floating_point() else 0
    return (
        sum(map(_elements, value.values() if isinstance(value, dict) else value))
        if isinstance(value, dict | list)
        else 0
    )


def cached_elements(config):
    """Elements that the model keeps for each token, and in the state of a request."""
    # A meta tensor has no values to branch on, and the choice of experts would need them.
    with warnings.catch_warnings(), torch.no_grad(), mock.patch.object(torch.Tensor, "__bool__", _truth):
        warnings.simplefilter("ignore")
        with torch.device("cpu" if config.model_type in _NEED_VALUES else "meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
            for name, module in model.named_modules():
                if name.endswith("experts") and not isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict):
                    module.forward = lambda x, *args, **kwargs: x
            ones = torch.ones(1, _TOKENS, dtype=torch.long)
            mask = {"attention_mask": ones} if hasattr(config, "type_vocab_size") else {}
            output = model(input_ids=ones, use_cache=True, **mask)
    cache = output.get("past_key_values") or output["cache_params"]
    paged = state = 0
    for layer in getattr(cache, "self_attention_cache", cache).layers:
        for name, value in vars(layer).items():
            if name in ("keys", "values"):
                paged += _elements(value)
            elif name == "conv_states":  # transformers also keeps the newest input, which the next step does not need
                kept = [each.shape for each in value.values() if each is not None]
                state += sum(math.prod(shape[:-1]) * (shape[-1] - 1) for shape in kept)
            else:
                state += _elements(value)
    return paged // _TOKENS, state
