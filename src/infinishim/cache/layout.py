"""The one definition of every shape in a cache, which planning and allocation both read. Needs no torch."""

import functools
import math
from collections.abc import Collection
from typing import NamedTuple

from infinishim.cache.config import Config, head_dim, linear_layers, quotient, size, stated_dtype, whole_number
from infinishim.cache.model_types import in_usual_terms

_FLOATS = {"float16": 2, "bfloat16": 2, "float32": 4}
_ITEMSIZES = _FLOATS | {"float8_e4m3fn": 1, "int8": 1}
_SPELLINGS = {"fp8": "float8_e4m3fn"}


class Slice(NamedTuple):
    """What one block or one slot takes of one of a layer's pools."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _ITEMSIZES[self.dtype]


class Layer(NamedTuple):
    """One layer's pools."""

    is_linear: bool
    parts: tuple[Slice, ...]
    """Keys and values; or conv and SSM state; or latent keys alone."""
    latent_values: int = 0
    """For latent attention, how many of a key's first elements are its value."""

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def is_scaled(self) -> bool:
        return self.parts[0].dtype not in _FLOATS


class Layout(NamedTuple):
    """One rank's share of a model's cache."""

    block_size: int
    layers: list[Layer]

    @property
    def full(self) -> list[Layer]:
        return [layer for layer in self.layers if not layer.is_linear]

    @property
    def linear(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.is_linear]

    @property
    def block_bytes(self) -> int:
        return sum(layer.nbytes for layer in self.full)

    @property
    def slot_bytes(self) -> int:
        return sum(layer.nbytes for layer in self.linear)

    def checked_slots(self, state_slots: int) -> int:
        """The slots to allocate: none for a model without linear layers."""
        slots = whole_number("state_slots", state_slots, 1 if self.linear else 0)
        return slots if self.linear else 0


def layout_of(config: Config, block_size: int, dtype: object, ssm_dtype: object, tp_size: int) -> Layout:
    config = in_usual_terms(config)
    block_size, tp_size = whole_number("block_size", block_size), whole_number("tp_size", tp_size)
    kv_dtype = _dtype_name("dtype", dtype, _ITEMSIZES)
    is_linear = linear_layers(config)
    # States are never held in 8 bits. Beside such a cache they have the model's own dtype.
    conv_dtype = kv_dtype if kv_dtype in _FLOATS else stated_dtype(config) or "bfloat16"
    conv_dtype = _dtype_name("the config's dtype", conv_dtype, _FLOATS)
    state_dtype = _dtype_name("ssm_dtype", ssm_dtype or config.get("mamba_ssm_dtype") or conv_dtype, _FLOATS)

    @functools.cache
    def layer(linear: bool, kind: str | None) -> Layer:
        if linear:
            return Layer(True, _slot(config, conv_dtype, state_dtype, tp_size))
        if config.get("kv_lora_rank"):
            return _latent(config, block_size, kv_dtype, tp_size)
        return Layer(False, _block(_of_kind(config, kind), block_size, kv_dtype, tp_size))

    return Layout(block_size, list(map(layer, is_linear, config.get("layer_types") or [None] * len(is_linear))))


def _dtype_name(argument: str, dtype: object, allowed: Collection[str]) -> str:
    name = str(dtype).removeprefix("torch.")
    name = _SPELLINGS.get(name, name)
    if name not in allowed:
        raise ValueError(f"{argument} is {dtype!r}; needs one of {', '.join(allowed)}")
    return name


def _of_kind(config: Config, kind: str | None) -> Config:
    """The config as a layer of one of its `layer_types` has it."""
    if config.get("model_type") == "mimo_v2_flash" and kind == "sliding_attention":
        return {**config, "num_key_value_heads": 2 * size(config, "num_key_value_heads")}
    return config


def _local_heads(config: Config, key: str, tp_size: int) -> int:
    """With more ranks than heads, each head is repeated on equally many ranks."""
    heads = size(config, key)
    if heads % tp_size and tp_size % heads:
        raise ValueError(f"tp_size is {tp_size}; needs a divisor or a multiple of the config's {key}, {heads}")
    return max(1, heads // tp_size)


def _block(config: Config, block_size: int, dtype: str, tp_size: int) -> tuple[Slice, ...]:
    key = "num_attention_heads" if config.get("num_key_value_heads") is None else "num_key_value_heads"
    heads = _local_heads(config, key, tp_size)
    if config.get("num_attention_heads") is not None:
        quotient(config, "num_attention_heads", key)
        _local_heads(config, "num_attention_heads", tp_size)
    key_dim = head_dim(config)
    return tuple(Slice((heads, block_size, dim), dtype) for dim in (key_dim, size(config, "v_head_dim", key_dim)))


def _latent(config: Config, block_size: int, dtype: str, tp_size: int) -> Layer:
    """One head, which every rank holds whole: the compressed vector, then the rotary part of the key."""
    if config.get("index_head_dim"):
        raise ValueError("the config has index_head_dim, so the model caches an indexer's keys too; needs plain MLA")
    if config.get("qk_rope_head_dim") is None:
        raise ValueError("the config has kv_lora_rank but no qk_rope_head_dim; needs both to size a latent cache")
    if config.get("num_attention_heads") is not None:
        _local_heads(config, "num_attention_heads", tp_size)
    rank, rotary = (
        size(config, "kv_lora_rank"),
        whole_number("the config's qk_rope_head_dim", config["qk_rope_head_dim"], 0),
    )
    return Layer(False, (Slice((1, block_size, rank + rotary), dtype),), rank)


def _slot(config: Config, dtype: str, ssm_dtype: str, tp_size: int) -> tuple[Slice, ...]:
    quotient(config, "linear_num_value_heads", "linear_num_key_heads")
    key_heads = _local_heads(config, "linear_num_key_heads", tp_size)
    value_heads = _local_heads(config, "linear_num_value_heads", tp_size)
    key_dim, value_dim = size(config, "linear_key_head_dim"), size(config, "linear_value_head_dim")
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    conv = Slice((channels, size(config, "linear_conv_kernel_dim") - 1), dtype)
    return conv, Slice((value_heads, value_dim, key_dim), ssm_dtype)
