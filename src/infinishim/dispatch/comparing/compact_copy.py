"""A private copy of a call that holds only the pages and slots that it touches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from infinishim.core.operation import Operation, Window
from infinishim.core.views import Arguments

_MOST_PADDING = 8


def indexed(tensor: Tensor, index: Tensor | tuple[Tensor, ...]) -> Tensor:
    """`tensor[index]`, which torch 2.7 lacks for fp8 on a CPU."""
    return tensor.view(torch.uint8)[index].view(tensor.dtype) if tensor.itemsize == 1 else tensor[index]


def _laid_out_like(model: Tensor, values: Tensor) -> Tensor:
    """A copy of `values` with `model`'s strides, so that a layout bug shows in the copy too.

    Strides that would leave it mostly gaps, or fold it onto itself, give way to dense ones in the same order.
    """
    span = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, model.stride(), strict=True))
    if 0 < values.numel() <= span <= _MOST_PADDING * values.numel() and 0 not in model.stride():
        return values.new_zeros(span).as_strided(values.shape, model.stride()).copy_(values)
    order = sorted(range(model.ndim), key=lambda axis: -(model.stride()[axis] or span))
    return torch.empty_permuted(values.shape, order, dtype=values.dtype, device=values.device).copy_(values)


class CompactCopy:
    """Cuts a call's pools down to the slices in use and renumbers its indices to match."""

    def __init__(self, operation: Operation, args: Arguments) -> None:
        self._slices: dict[int, Tensor] = {}
        self._reach: dict[int, int] = {}
        self._indices: dict[int, Tensor] = {}
        self._windows: dict[int, Tensor] = {}
        for pool in operation.pools():
            if isinstance(pool, Window):
                self._cut_to(pool, args[pool.starts.position].long())
                continue
            limit = pool.tensors[0].shape[0] * pool.per_slice
            indices = [args[spec.position].long() for spec in pool.indices]
            followed = [(index >= 0) & (index < limit) for index in indices]
            if pool.followed is not None:
                followed[0] &= pool.followed(args).to(indices[0].device)
            named = [index[mask] for index, mask in zip(indices, followed, strict=True)]
            device = (indices or [args[pool.tensors[0].position]])[0].device
            used = torch.cat([*named, torch.arange(pool.leading, device=device) * pool.per_slice])
            # An empty pool is a case of its own, so a call that touches nothing still gets a slice.
            slices = (used // pool.per_slice).unique() if len(used) else used.new_zeros(min(limit, 1))
            self._slices.update((spec.position, slices) for spec in pool.tensors)
            if pool.reach is not None:
                self._reach.update(dict.fromkeys((spec.position for spec in pool.tensors), pool.reach(args)))
            for spec, index, mask in zip(pool.indices, indices, followed, strict=True):
                renumbered = torch.searchsorted(slices, (index // pool.per_slice).contiguous())
                renumbered = renumbered * pool.per_slice + index % pool.per_slice
                self._indices[spec.position] = renumbered.masked_fill(~mask, -1).to(args[spec.position].dtype)

    def _cut_to(self, window: Window, starts: Tensor) -> None:
        inside = starts.clamp(0, window.tensors[0].shape[2] - window.length)
        tokens = inside[:, None] + torch.arange(window.length, device=starts.device)
        self._windows.update((spec.position, tokens[:, None, :, None]) for spec in window.tensors)
        self._indices[window.starts.position] = (starts - inside).to(getattr(torch, window.starts.dtype))

    def part_of(self, args: Arguments, position: int) -> Tensor:
        """The touched slices of one of the real call's tensors, as they are now."""
        if position in self._windows:
            return args[position].take_along_dim(self._windows[position], 2)
        tensor = args[position][:, : self._reach[position]] if position in self._reach else args[position]
        return indexed(tensor, self._slices[position]) if position in self._slices else tensor

    def copy_of(self, args: Arguments) -> list[Any]:
        """All the arguments, sharing no memory with the real call."""
        return [
            _laid_out_like(arg, self._indices[at] if at in self._indices else self.part_of(args, at))
            if isinstance(arg, Tensor)
            else arg
            for at, arg in enumerate(args)
        ]


def duplicate(args: Sequence[Any], device: str | None = None) -> list[Any]:
    """A copy of a compact copy's arguments, optionally on another device."""
    return [_laid_out_like(arg, arg.to(device or arg.device)) if isinstance(arg, Tensor) else arg for arg in args]
