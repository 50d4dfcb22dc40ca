"""Turn transformers' description of a mask into a layout, once for all the layers of a forward pass.

The mask decides what a query sees, as in transformers' eager attention: not every model also passes its window.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any, cast

import torch
from torch import Tensor
from transformers import masking_utils

from infinishim.compat.transformers.layouts import CAUSAL, FULL, Layout, Packed, Rows, Window, layout_of_mask
from infinishim.core.errors import InvalidCallError

_HIDDEN = -9984.0
"""An additive mask hides a key with this or less: the customary -10000, as bfloat16 rounds it."""


def _same(one: Any, other: Any) -> bool:
    """Whether two mask functions are the same code around the same numbers."""
    if isinstance(one, FunctionType) and isinstance(other, FunctionType):
        held = [tuple(cell.cell_contents for cell in function.__closure__ or ()) for function in (one, other)]
        return one.__code__ is other.__code__ and _same(*held)
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return isinstance(one, int) and isinstance(other, int) and one == other


def _plain_masks(size: int | None) -> dict[Window, Callable[..., Any]]:
    masks = {CAUSAL: masking_utils.causal_mask_function, FULL: masking_utils.bidirectional_mask_function}
    if size:
        masks[size - 1, 0] = masking_utils.sliding_window_causal_mask_function(size)
        masks[size, size] = masking_utils.sliding_window_bidirectional_mask_function(size)
    return masks


def _spans(kept: Tensor) -> list[tuple[int, int]] | None:
    """Where each row's keys start and stop, unless one has padding between keys."""
    counts, starts = kept.sum(-1), kept.int().argmax(-1)
    stops = kept.shape[-1] - kept.flip(-1).int().argmax(-1)
    rows = torch.stack([starts, stops, counts], 1).tolist()
    if any(count and stop - start != count for start, stop, count in rows):
        return None
    return [(start, start + count) for start, _, count in rows]


def _plain_layout(window: Window, mask: dict[str, Any]) -> Layout | None:
    """The layout of a window over padded rows, if that takes no list of keys."""
    batch, queries, keys, first = (mask[name] for name in ("batch_size", "q_length", "kv_length", "kv_offset"))
    shape, first = (batch, 1, queries, keys), int(first)
    # A static cache has room beyond the last query.
    end = keys if window == FULL else int(mask["q_offset"]) + queries - first
    if not 0 < end <= keys or (window[1] > 0 and end < keys):
        return None
    padding = masking_utils.prepare_padding_mask(mask["attention_mask"], keys, first)
    spans = [(0, end)] * batch if padding is None else _spans(padding[:, first : first + end].expand(batch, -1))
    if spans is None:
        return None

    def indices(values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=mask["device"])

    if window[1] > 0 and any(stop < end for _, stop in spans):
        if queries != keys:
            return None
        cuts = indices([*(row * keys + at for row, span in enumerate(spans) for at in (0, *span)), batch * keys])
        return Packed(shape, window, cuts, cuts, keys, keys)
    if window != FULL:  # causality hides padding on the right from every query that is not padding itself
        spans = [(start if start < stop else end, end) for start, stop in spans]
    # A compiled decoding step, for which transformers allows no skip, must see the same kind of layout each time.
    if all(span == (0, keys) for span in spans) and (window[1] or mask.get("allow_is_causal_skip", True)):
        return Rows(shape, window)
    starts, ends = map(indices, zip(*spans, strict=True))
    return Rows(shape, window, starts, ends)


def _written_out(mask: dict[str, Any], **changes: Any) -> Tensor:
    always = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return cast(Tensor, masking_utils.sdpa_mask(**{**mask, **always, **changes}))[:, 0]


@torch.compiler.disable
def _read(mask: dict[str, Any]) -> Layout | None:
    plain = _plain_masks(mask.get("local_size"))
    window = next((window for window, function in plain.items() if _same(function, mask["mask_function"])), None)
    if window is None:
        # An overlay often changes nothing, as that for images in a prompt that has none.
        visible = _written_out(mask)
        alike = (w for w, function in plain.items() if torch.equal(visible, _written_out(mask, mask_function=function)))
        if (window := next(alike, None)) is None:
            return layout_of_mask(visible)
    layout = _plain_layout(window, mask) or layout_of_mask(_written_out(mask))
    hides_nothing = isinstance(layout, Rows) and window == FULL and layout.starts is None
    return None if hides_nothing and mask.get("allow_is_bidirectional_skip") else layout


def layout_for(**mask: Any) -> Layout | None:
    """Our entry in `AttentionMaskInterface`. It reads the padding on the host."""
    padding, function = mask["attention_mask"], mask["mask_function"]
    if isinstance(padding, Layout):  # `generate` has made it ahead of the forward pass
        return padding
    batch, queries, keys = mask["batch_size"], mask["q_length"], mask["kv_length"]
    if padding is None and function is masking_utils.causal_mask_function:  # torch.compile can follow this much
        end = mask["q_offset"] + queries - mask["kv_offset"]
        if isinstance(end, Tensor):
            return Rows((batch, 1, queries, keys), CAUSAL, None, end.int().repeat(batch))
        if end == keys:
            return Rows((batch, 1, queries, keys), CAUSAL)
    return _read(mask)


@torch.compiler.disable
def layout_of_tensor(mask: Tensor, shape: tuple[int, int, int, int]) -> Layout:
    """The layout of a boolean or additive mask that the caller or the model has written out."""
    if mask.ndim != 4 or any(seen not in (1, needed) for seen, needed in zip(mask.shape, shape, strict=True)):
        raise InvalidCallError(f"attention_mask is {tuple(mask.shape)}; needs to broadcast to {shape}")
    if mask.dtype != torch.bool:
        if not mask.is_floating_point() or not ((mask == 0) | (mask <= _HIDDEN)).all():
            raise InvalidCallError(
                f"attention_mask is {mask.dtype} and holds a bias; needs booleans, or floats that are 0 or at most "
                f'{_HIDDEN:g}. Use attn_implementation="sdpa" for this model'
            )
        mask = mask == 0
    return layout_of_mask(mask.expand(shape)[:, 0])
