"""Make transformers know our attention, by name."""

import functools
from collections.abc import Callable
from typing import Any

import wrapt
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.generation.continuous_batching import ContinuousBatchingManager

from infinishim.compat.transformers.attention import attention_forward
from infinishim.compat.transformers.masks import layout_for

NAME = "infinishim"
_PAGED_NAME = f"paged|{NAME}"
"""Continuous batching has names of its own in some releases. This one has no mask function, so it builds none."""


def _keep_our_attention(choose: Callable[..., None], manager: Any, args: tuple[Any, ...], kwargs: Any) -> None:
    """Continuous batching would swap an attention that is not transformers' own for another, or reject it."""
    model = args[0] if args else kwargs["model"]
    if model.config._attn_implementation != NAME:
        choose(*args, **kwargs)
    elif _PAGED_NAME in AttentionInterface():
        model.set_attn_implementation(_PAGED_NAME)
        manager._original_attn_impl = NAME


@functools.cache
def register() -> None:
    """Make `attn_implementation="infinishim"` available. Idempotent. Models that name another are not affected."""
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, layout_for)
    if "paged|sdpa" in AttentionInterface():
        AttentionInterface.register(_PAGED_NAME, attention_forward)
    if hasattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn"):
        wrapt.wrap_function_wrapper(ContinuousBatchingManager, "switch_to_cb_friendly_attn", _keep_our_attention)
