"""The one definition of every shape in a cache, which planning and allocation both read. Needs no torch."""

import math
from typing import NamedTuple

from infinishim.cache.config import Config, head_dim, language_model, linear_layers, quotient, size, whole_number

_ITEMSIZES = {"float16": 2, "bfloat16": 2, "float32": 4}


class Slice(NamedTuple):
    """What one block or one slot takes of one of a layer's pools."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _ITEMSIZES[self.dtype]


class Layout(NamedTuple):
    """One rank's share of a model's cache."""

    is_linear: list[bool]
    """By layer."""
    block_size: int
    block: tuple[Slice, ...]
    """The keys and the values of a full layer; nothing if the model has none."""
    slot: tuple[Slice, ...]
    """The conv state and the SSM state of a linear layer; nothing if the model has none."""

    @property
    def block_bytes(self) -> int:
        return self.is_linear.count(False) * sum(part.nbytes for part in self.block)

    @property
    def slot_bytes(self) -> int:
        return self.is_linear.count(True) * sum(part.nbytes for part in self.slot)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size) if self.block else 0

    def checked_slots(self, state_slots: int) -> int:
        """The slots to allocate: none for a model without linear layers."""
        slots = whole_number("state_slots", state_slots, 1 if self.slot else 0)
        return slots if self.slot else 0


def layout_of(config: Config, block_size: int, dtype: object, ssm_dtype: object, tp_size: int) -> Layout:
    config = language_model(config)
    block_size, tp_size = whole_number("block_size", block_size), whole_number("tp_size", tp_size)
    model_dtype = _dtype_name("dtype", dtype)
    state_dtype = _dtype_name("ssm_dtype", ssm_dtype or config.get("mamba_ssm_dtype") or dtype)
    is_linear = linear_layers(config)
    block = () if all(is_linear) else _block(config, block_size, model_dtype, tp_size)
    slot = _slot(config, model_dtype, state_dtype, tp_size) if any(is_linear) else ()
    return Layout(is_linear, block_size, block, slot)


def _dtype_name(argument: str, dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in _ITEMSIZES:
        raise ValueError(f"{argument} is {dtype!r}; needs one of {', '.join(_ITEMSIZES)}")
    return name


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


def _slot(config: Config, dtype: str, ssm_dtype: str, tp_size: int) -> tuple[Slice, ...]:
    quotient(config, "linear_num_value_heads", "linear_num_key_heads")
    key_heads = _local_heads(config, "linear_num_key_heads", tp_size)
    value_heads = _local_heads(config, "linear_num_value_heads", tp_size)
    key_dim, value_dim = size(config, "linear_key_head_dim"), size(config, "linear_value_head_dim")
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    conv = Slice((channels, size(config, "linear_conv_kernel_dim") - 1), dtype)
    return conv, Slice((value_heads, value_dim, key_dim), ssm_dtype)
