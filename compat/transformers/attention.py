"""The function that transformers' attention layers call."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from infinishim.compat.forward_only import tracked, without_backward
from infinishim.compat.transformers.layouts import CAUSAL, FULL, Layout, Packed, Rows, Window
from infinishim.compat.transformers.masks import layout_of_tensor
from infinishim.core.errors import InvalidCallError

_FOR_OTHERS = frozenset({
    "cache_position", "deterministic", "labels", "logits_indices", "logits_processor_args", "logits_to_keep",
    "num_items_in_batch", "output_hidden_states", "output_router_logits", "position_ids", "read_index", "return_dict",
    "seq_idx", "use_cache", "write_index",
})  # fmt: skip
"""Arguments that models hand to all their layers, and that do not bear on attention's result."""


def _refuse(module: torch.nn.Module, names: list[str]) -> InvalidCallError:
    return InvalidCallError(
        f'{type(module).__name__} passes {", ".join(names)}, which attn_implementation="infinishim" does not '
        'implement; leave that out, or use "eager" for this model'
    )


def _window(causal: bool, size: int | tuple[int, int] | None) -> Window:
    """transformers counts the query's own key in the size of a window."""
    if size is None:
        return CAUSAL if causal else FULL
    left, right = size if isinstance(size, tuple | list) else (size - 1, size - 1)
    return left, 0 if causal else right


def _configured_window(module: Any) -> int | None:
    """The window by which continuous batching keeps this layer's cache. It builds no mask that would tell."""
    kinds = getattr(module.config, "layer_types", None)
    slides = not kinds or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if slides else None


@functools.cache
def _takes_indices(cache_type: Any) -> bool:
    return "read_index" in inspect.signature(cache_type.update).parameters


@torch.compiler.disable
def _through_paged_cache(module: Any, key: Tensor, value: Tensor, extra: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Write and read continuous batching's cache, in the releases that leave this to the attention function.

    That leaves this layer's own offsets and bounds in `extra`.
    """
    cache = extra.pop("cache")
    if not _takes_indices(type(cache)):  # type: ignore[arg-type]
        return cache.update(key, value, module.layer_idx, extra)
    kind = "full_attention" if _configured_window(module) is None else "sliding_attention"
    for bound in ("q", "k"):
        extra.setdefault(f"max_length_{bound}", extra.pop(f"max_seqlen_{bound}", None))
    for name in ("cu_seq_lens_k", "max_length_k"):
        if isinstance(extra[name], dict):
            extra[name] = extra[name][kind]
    key, value = cache.update(key, value, module.layer_idx, extra["read_index"], extra["write_index"])
    return key.transpose(0, 1)[None], value.transpose(0, 1)[None]


def _layout(mask: Any, shape: tuple[int, int, int, int], window: Window, extra: dict[str, Any]) -> Layout:
    """Takes the offsets of packed sequences out of `extra`."""
    cu_q, cu_k = extra.pop("cu_seq_lens_q", None), extra.pop("cu_seq_lens_k", None)
    max_q, max_k = extra.pop("max_length_q", None), extra.pop("max_length_k", None)
    if isinstance(mask, Tensor):
        mask = layout_of_tensor(mask, shape)
    elif mask is not None and not isinstance(mask, Layout):
        raise InvalidCallError(f"attention_mask is a {type(mask).__name__}; needs a tensor")
    if mask is not None and mask.shape != shape:
        raise InvalidCallError(f"attention_mask is {mask.shape}; needs {shape}, for these queries and keys")
    if cu_q is None and cu_k is None:
        return mask or Rows(shape, window)

    if cu_q is None or cu_k is None:
        raise InvalidCallError("one of cu_seq_lens_q and cu_seq_lens_k is missing; needs both or neither")
    if isinstance(mask, Packed) and mask.keeps_apart(cu_q, cu_k):
        return mask
    if mask is not None and not (isinstance(mask, Rows) and mask.starts is None):
        raise InvalidCallError("cu_seq_lens_q comes with a mask that pads or packs otherwise; needs one or the other")
    max_q = shape[0] * shape[2] if max_q is None else max_q
    max_k = shape[0] * shape[3] if max_k is None else max_k
    return Packed(shape, window if mask is None else mask.window, cu_q.int(), cu_k.int(), max_q, max_k)


def _token_major(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    if torch.is_autocast_enabled(device):
        tensor = tensor.to(torch.get_autocast_dtype(device))
    tensor = tensor.transpose(1, 2)
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Layout | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    output_attentions: bool | None = None,
    **extra: Any,
) -> tuple[Tensor, None]:
    """Our entry in `AttentionInterface`. An argument that is neither understood nor None is an error.

    Args:
        query, key, value: (batch, heads, tokens, size).
        is_causal, sliding_window: Count where there is no mask, which would say both.
        s_aux: The sinks, (heads,).

    Returns:
        (batch, queries, heads, value_size), and None for the weights.
    """
    if dropout:
        raise InvalidCallError(f"dropout is {dropout}; needs 0, as this attention is for inference: call model.eval()")
    if output_attentions:
        raise _refuse(module, ["output_attentions"])
    if "write_index" in extra:
        sliding_window = sliding_window or _configured_window(module)
        if extra.get("cache") is not None:
            key, value = _through_paged_cache(module, key, value, extra)
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    shape = query.shape[0], 1, query.shape[2], key.shape[2]
    layout = _layout(attention_mask, shape, _window(causal, sliding_window), extra)
    if unknown := [name for name, given in extra.items() if given is not None and name not in _FOR_OTHERS]:
        raise _refuse(module, unknown)

    sources = tracked(query, key, value, s_aux)
    with torch.no_grad():
        sinks = None if s_aux is None else s_aux.float()
        q, k, v = _token_major(query), _token_major(key), _token_major(value)
        out = layout.attend(q, k, v, softmax_scale=scaling, softcap=softcap or 0.0, sinks=sinks)
    return without_backward(out, sources), None
