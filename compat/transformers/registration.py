"""Make transformers know our attention, by name."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import wrapt
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.generation.continuous_batching import ContinuousBatchingManager

from infinishim.compat.transformers.attention import attention_forward
from infinishim.compat.transformers.layouts import FULL, Layout
from infinishim.compat.transformers.masks import layout_for

NAME = "infinishim"
_BATCHING_NAME = "infinishim_batching"
"""A model's, while continuous batching has it."""


@dataclass(frozen=True)
class _Postponed(Layout):
    """Continuous batching brings offsets of its own. Working out a layout would only stall it and break its graphs."""

    mask: dict[str, Any]


def _postpone(**mask: Any) -> Layout:
    if isinstance(mask["attention_mask"], Layout):
        return mask["attention_mask"]
    # A static cache advances its offset in place.
    mask = {name: value.clone() if isinstance(value, Tensor) else value for name, value in mask.items()}
    return _Postponed((mask["batch_size"], 1, mask["q_length"], mask["kv_length"]), FULL, mask)


def _attention_while_batching(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **rest: Any) -> Any:
    if isinstance(attention_mask, _Postponed):
        attention_mask = None if "write_index" in rest else layout_for(**attention_mask.mask)
    return attention_forward(module, query, key, value, attention_mask, **rest)


def _keep_our_attention(choose: Callable[..., None], manager: Any, args: tuple[Any, ...], kwargs: Any) -> None:
    """Continuous batching would swap an attention that is not transformers' own for another, or reject it."""
    model = args[0] if args else kwargs["model"]
    if model.config._attn_implementation == NAME:
        model.set_attn_implementation(_BATCHING_NAME)
        manager._original_attn_impl = NAME
    elif model.config._attn_implementation != _BATCHING_NAME:
        choose(*args, **kwargs)


@functools.cache
def register() -> None:
    """Make `attn_implementation="infinishim"` available. Idempotent. Models that name another are not affected."""
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, layout_for)
    AttentionInterface.register(_BATCHING_NAME, _attention_while_batching)
    AttentionMaskInterface.register(_BATCHING_NAME, _postpone)
    if hasattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn"):
        wrapt.wrap_function_wrapper(ContinuousBatchingManager, "switch_to_cb_friendly_attn", _keep_our_attention)
