"""Read what decides the size of a cache out of a model's `config.json`. Needs no torch."""

import contextlib
import operator
import reprlib
from collections.abc import Mapping
from typing import Any

Config = Mapping[str, Any]

_NESTS = ("text_config", "llm_config", "language_config")
_LINEAR = "linear_attention"
_PAGED = ("full_attention", "sliding_attention", "chunked_attention")
_EVERY_FOURTH = ("qwen3_next", "qwen3_5")
"""Model types in which every fourth layer is a full one unless the config says otherwise."""
_MOST_LAYERS = 100_000


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int. A float passes if it has no fraction."""
    with contextlib.suppress(TypeError):
        number = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
        if number >= least and not isinstance(value, bool):
            return number
    raise ValueError(f"{name} is {reprlib.repr(value)}; needs a whole number of at least {least}")


def size(config: Config, key: str, default: int | None = None) -> int:
    if config.get(key) is not None:
        return whole_number(f"the config's {key}", config[key])
    if default is None:
        raise ValueError(f"the config has no {key}; needs it to size the cache")
    return default


def language_model(config: Config) -> Config:
    """The part of a config that describes the decoder. It inherits the outer dtype and type if it names none."""
    if not isinstance(config, Mapping):
        raise ValueError(f"config is {reprlib.repr(config)}; needs the mapping that a config.json holds")
    for nest in _NESTS:
        if isinstance(config.get(nest), Mapping):
            inner = language_model(config[nest])
            kind = inner.get("model_type") or config.get("model_type")
            return {**inner, "model_type": kind, "dtype": stated_dtype(inner) or stated_dtype(config)}
    return config


def stated_dtype(config: Config) -> Any:
    return config.get("dtype") or config.get("torch_dtype")


def linear_layers(config: Config) -> list[bool]:
    """For each layer, whether it keeps a state in place of keys and values."""
    kinds = config.get("layer_types")
    if kinds is not None and not (isinstance(kinds, list | tuple) and kinds):
        raise ValueError(f"the config's layer_types is {reprlib.repr(kinds)}; needs a list with an entry per layer")
    layers = size(config, "num_hidden_layers", len(kinds) if kinds else None)
    if layers > _MOST_LAYERS:
        raise ValueError(f"the config's num_hidden_layers is {layers}; needs at most {_MOST_LAYERS}")
    if kinds is None:
        interval = size(config, "full_attention_interval", _usual_interval(config))
        return [(layer + 1) % interval != 0 for layer in range(layers)]
    if len(kinds) != layers:
        raise ValueError(f"the config's layer_types has {len(kinds)} entries; needs num_hidden_layers, {layers}")
    known = (*_PAGED, _LINEAR)
    for layer, kind in enumerate(kinds):
        if kind not in known:
            raise ValueError(f"the config's layer_types[{layer}] is {kind!r}; needs one of {', '.join(known)}")
    return [kind == _LINEAR for kind in kinds]


def _usual_interval(config: Config) -> int | None:
    if str(config.get("model_type")).startswith(_EVERY_FOURTH):
        return 4
    return None if any(str(key).startswith("linear_") for key in config) else 1


def head_dim(config: Config) -> int:
    for key in ("head_dim", "kv_channels"):
        if config.get(key) is not None:
            return size(config, key)
    return quotient(config, "hidden_size", "num_attention_heads")


def quotient(config: Config, dividend: str, divisor: str) -> int:
    whole, parts = size(config, dividend), size(config, divisor)
    if whole % parts:
        raise ValueError(f"the config's {dividend} is {whole}; needs a multiple of its {divisor}, {parts}")
    return whole // parts
