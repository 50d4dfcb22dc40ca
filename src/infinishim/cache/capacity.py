"""How many blocks and requests fit in a budget. Needs no torch."""

from dataclasses import dataclass

from infinishim.cache.config import Config, whole_number
from infinishim.cache.layout import Layout, layout_of


@dataclass(frozen=True)
class Capacity:
    """What one rank's cache holds.

    Attributes:
        num_blocks: The blocks of keys and values that fit beside the state pools.
        block_size: Tokens in a block.
        block_bytes: One block, over all full layers.
        state_slots: 0 for a model without linear layers.
        state_bytes: All the slots, over all linear layers.
    """

    num_blocks: int
    block_size: int
    block_bytes: int
    state_slots: int
    state_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.num_blocks * self.block_bytes + self.state_bytes

    def max_requests(self, tokens: int) -> int:
        """How many requests of this length can be held at once."""
        blocks = -(-whole_number("tokens", tokens) // self.block_size)
        if not self.block_bytes:
            return self.state_slots
        by_blocks = self.num_blocks // blocks
        return min(by_blocks, self.state_slots or by_blocks)


def plan_capacity(
    config: Config,
    *,
    memory_bytes: int,
    state_slots: int,
    block_size: int,
    dtype: object,
    ssm_dtype: object = None,
    tp_size: int = 1,
) -> Capacity:
    """Set the state pools aside from a budget, and fill the rest with blocks of keys and values.

    Args:
        config: The mapping in a model's `config.json`.
        memory_bytes: The budget for the cache on each rank.
        state_slots: Each running request of a hybrid model needs one.
        block_size: Tokens in a block.
        dtype: Of keys, values and the conv state: a torch dtype or its name. With `float8_e4m3fn` or `int8`, the
            conv state has the config's dtype, or else bfloat16.
        ssm_dtype: Of the SSM state. By default the config's `mamba_ssm_dtype`, or else the conv state's.
        tp_size: The ranks that share the heads.

    Raises:
        ValueError: for a config or an argument that is wrong, or a budget that fits no block.
    """
    return fit(layout_of(config, block_size, dtype, ssm_dtype, tp_size), memory_bytes, state_slots)


def fit(layout: Layout, memory_bytes: int, state_slots: int) -> Capacity:
    memory_bytes, slots = whole_number("memory_bytes", memory_bytes, 0), layout.checked_slots(state_slots)
    state_bytes, block_bytes = slots * layout.slot_bytes, layout.block_bytes
    if memory_bytes < state_bytes + block_bytes:
        beside = f" and {state_bytes} for {slots} state slots" if slots else ""
        raise ValueError(
            f"the memory budget is {memory_bytes} bytes; needs at least {state_bytes + block_bytes}: "
            f"{block_bytes} for one block{beside}"
        )
    blocks = (memory_bytes - state_bytes) // block_bytes if block_bytes else 0
    return Capacity(blocks, layout.block_size, block_bytes, slots, state_bytes)
