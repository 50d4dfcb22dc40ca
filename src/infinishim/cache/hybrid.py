"""The cache itself: its pools, who holds which block and slot, and the index tensors that say so."""

from collections.abc import Hashable, Mapping
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from infinishim.cache.capacity import fit
from infinishim.cache.config import Config, whole_number
from infinishim.cache.layout import Layer, layout_of


class CacheFullError(RuntimeError):
    """There are too few free blocks or slots. The cache is as it was before the call."""


class Step(NamedTuple):
    """The index tensors of one forward pass, over N requests with T new tokens in all, packed in order.

    Attributes:
        block_tables: (N, width) int32, padded with 0.
        seq_lens: (N,) int32: each request's length, with its new tokens.
        cu_seqlens: (N + 1,) int32: where each request's new tokens start.
        slot_mapping: (T,) int64: where each token's key and value go.
        positions: (T,) int64: each token's position in its request.
        state_indices: (N,) int32: both the initial and the final state indices. -1 without linear layers.
    """

    block_tables: Tensor
    seq_lens: Tensor
    cu_seqlens: Tensor
    slot_mapping: Tensor
    positions: Tensor
    state_indices: Tensor


class _Holding(NamedTuple):
    slot: int
    blocks: list[int]
    length: int


class HybridCache:
    """Paged keys and values for a model's full layers, and state pools for its linear ones, on one rank.

    It takes the arguments of `plan_capacity`, and its pools are exactly what that plans. A request is any hashable
    id. A call that raises changes nothing. One thread at a time may use it.

    Attributes:
        capacity: The plan that was allocated.
    """

    def __init__(
        self,
        config: Config,
        *,
        memory_bytes: int,
        state_slots: int,
        block_size: int,
        dtype: torch.dtype | str,
        ssm_dtype: torch.dtype | str | None = None,
        tp_size: int = 1,
        device: torch.device | str = "cpu",
    ) -> None:
        self._layout = layout = layout_of(config, block_size, dtype, ssm_dtype, tp_size)
        self.capacity = fit(layout, memory_bytes, state_slots)
        blocks, slots = self.capacity.num_blocks, self.capacity.state_slots
        with torch.inference_mode(False):  # or the tensors could not be written outside that mode
            self._pools = [_pools(slots if layer.is_linear else blocks, layer, device) for layer in layout.layers]
            self._scales = [_scales(layer, device) for layer in layout.layers]
        self._device = self._pools[0][0].device
        self._free_blocks = list(reversed(range(blocks)))
        self._free_slots = list(reversed(range(slots)))
        self._held: dict[Hashable, _Holding] = {}

    @property
    def free_blocks(self) -> int:
        return len(self._free_blocks)

    @property
    def free_slots(self) -> int:
        return len(self._free_slots)

    def kv(self, layer: int) -> tuple[Tensor, Tensor]:
        """A full layer's keys and values, (blocks, kv_heads, block_size, head_dim).

        The canonical operators take `.transpose(1, 2)` of each. With latent attention there is one head, and the
        values are a view of the keys' first `kv_lora_rank` elements.
        """
        return self._pools_of(layer, linear=False)

    def scales(self, layer: int) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """A full layer's `k_scale` and `v_scale`: float32 (kv_heads,) if the cache has 8 bits, else None.

        They start as 1. Fill them in place before the first write. With latent attention they are one tensor.
        """
        self._pools_of(layer, linear=False)
        return self._scales[layer]

    def state(self, layer: int) -> tuple[Tensor, Tensor]:
        """A linear layer's conv state, (slots, C, W - 1), and SSM state, (slots, Hv, V, K)."""
        return self._pools_of(layer, linear=True)

    def add(self, request: Hashable) -> None:
        """Admit a request without tokens, and give it a zeroed state slot."""
        if request in self._held:
            raise ValueError(f"request is {request!r}, which the cache already holds; needs a new id")
        slot = -1
        if self.capacity.state_slots:
            if not self._free_slots:
                raise CacheFullError(
                    f"request {request!r} needs a state slot, and all {self.capacity.state_slots} are taken; "
                    "release a request first"
                )
            slot = self._free_slots[-1]
            layers = [pools for pools, layer in zip(self._pools, self._layout.layers, strict=True) if layer.is_linear]
            torch._foreach_zero_([pool[slot] for pools in layers for pool in pools])
            self._free_slots.pop()
        self._held[request] = _Holding(slot, [], 0)

    def extend(self, tokens: Mapping[Hashable, int]) -> Step:
        """Make room for so many more tokens of each request, all or none, and describe the pass that adds them."""
        if not isinstance(tokens, Mapping):
            raise ValueError(f"tokens is of type {type(tokens).__name__}; needs a mapping from request to count")
        before = [self._holding(request) for request in tokens]
        counts = [whole_number(f"tokens[{request!r}]", count) for request, count in tokens.items()]
        lengths = [held.length + count for held, count in zip(before, counts, strict=True)]
        wanted = [self._blocks_for(n) - len(held.blocks) for held, n in zip(before, lengths, strict=True)]
        remaining = self.free_blocks - sum(wanted)
        if remaining < 0:
            raise CacheFullError(
                f"{sum(counts)} more tokens need {sum(wanted)} blocks, and {self.free_blocks} of "
                f"{self.capacity.num_blocks} are free; release a request, or add fewer tokens"
            )
        fresh = self._free_blocks[remaining:]
        after = [
            _Holding(held.slot, held.blocks + [fresh.pop() for _ in range(blocks)], length)
            for held, blocks, length in zip(before, wanted, lengths, strict=True)
        ]
        step = self._step(after, counts)  # the device can be out of memory, so nothing is recorded before this
        del self._free_blocks[remaining:]
        self._held.update(zip(tokens, after, strict=True))
        return step

    def length(self, request: Hashable) -> int:
        """The tokens that a request has room for so far."""
        return self._holding(request).length

    def release(self, request: Hashable) -> None:
        """Take back a request's blocks and slot."""
        held = self._holding(request)
        del self._held[request]
        self._free_blocks += reversed(held.blocks)
        if self.capacity.state_slots:
            self._free_slots.append(held.slot)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.capacity.block_size) if self.capacity.block_bytes else 0

    def _holding(self, request: Hashable) -> _Holding:
        if request not in self._held:
            raise ValueError(f"request is {request!r}, which is unknown or already released; needs one that was added")
        return self._held[request]

    def _pools_of(self, layer: int, linear: bool) -> tuple[Tensor, Tensor]:
        if layer not in range(len(self._pools)):
            raise ValueError(f"layer is {layer!r}; needs 0 to {len(self._pools) - 1}")
        if self._layout.layers[layer].is_linear != linear:
            kind, method = ("full", "kv") if linear else ("linear", "state")
            raise ValueError(f"layer is {layer}, which has {kind} attention; needs {method}({layer})")
        return self._pools[layer]

    def _step(self, holdings: list[_Holding], counts: list[int]) -> Step:
        size = self._layout.block_size
        width = max((len(held.blocks) for held in holdings), default=0)
        positions, slot_mapping = [], []
        for held, count in zip(holdings, counts, strict=True):
            new = range(held.length - count, held.length)
            positions += list(new)
            slot_mapping += [held.blocks[at // size] * size + at % size if held.blocks else -1 for at in new]

        def tensor(values: object, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=self._device)

        return Step(
            tensor([held.blocks + [0] * (width - len(held.blocks)) for held in holdings]).view(len(holdings), width),
            tensor([held.length for held in holdings]),
            tensor([0, *accumulate(counts)]),
            tensor(slot_mapping, torch.int64),
            tensor(positions, torch.int64),
            tensor([held.slot for held in holdings]),
        )


def _pools(count: int, layer: Layer, device: torch.device | str) -> tuple[Tensor, Tensor]:
    pools = [torch.zeros(count, *part.shape, dtype=getattr(torch, part.dtype), device=device) for part in layer.parts]
    return pools[0], pools[0][..., : layer.latent_values] if layer.latent_values else pools[1]


def _scales(layer: Layer, device: torch.device | str) -> tuple[Tensor, Tensor] | tuple[None, None]:
    if not layer.is_scaled:
        return None, None
    scales = [torch.ones(part.shape[0], dtype=torch.float32, device=device) for part in layer.parts]
    return scales[0], scales[-1]
