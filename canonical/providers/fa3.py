"""FlashAttention 3, through its torch operator: the public functions cannot write into a given `out`."""

import importlib
from collections.abc import Iterator

import torch

from infinishim.canonical.providers.fa3_and_fa4 import SHARED_OPTIONS, SHARED_RULES, forward_call, head_sizes_refused
from infinishim.canonical.providers.key_counts import key_counts_cost
from infinishim.canonical.providers.provider import Implementation, Provider, refusing_if_compiled_out
from infinishim.canonical.providers.rules import nan_leak
from infinishim.core.platform import H100, Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import Runner
from infinishim.kernels.attention import Attention

_MAX_SPLITS = 256
_MAX_CHOSEN_SPLITS = 128
_SCRATCH_BYTES = 128 << 20


def _load() -> str:
    # The top-level module of this name is FlashAttention 3; importing it registers the operator.
    package = importlib.import_module("flash_attn_interface")
    if not hasattr(torch.ops.flash_attn_3, "fwd"):
        raise ImportError("flash_attn_interface does not register flash_attn_3::fwd; needs FlashAttention 3.0")
    return f"FlashAttention {getattr(package, '__version__', 3)}"


def _limits(op: Attention, platform: Platform) -> Iterator[Reason]:
    if platform.capability > (9, 0):
        yield Reason("device", "the GPU is newer than Hopper; needs compute capability 8.0 to 9.0", "use fa4")
    keys, values = op.head_dim, op.value_dim
    unequal = (128 < keys <= 192 and 96 < values <= 128) or (keys <= 64 and values <= 512)
    if not (keys == values <= 256 or (unequal and platform.capability == (9, 0))):
        yield head_sizes_refused(op, "equal sizes up to 256 or, on Hopper, about 192 and 128, or up to 64 and 512")
    # Which paged calls load whole tiles depends on tile sizes that vary with the build, so any may.
    yield nan_leak("it loads whole tiles of values")


def _splits(op: Attention) -> int:
    """0 leaves it to FlashAttention, which plans packed queries as one sequence and keeps all of `out` per split."""
    if op.num_splits or op.cu_q is None:
        return min(op.num_splits, _MAX_SPLITS)
    return 0 if 4 * _MAX_CHOSEN_SPLITS * op.query_tokens * op.heads * op.value_dim <= _SCRATCH_BYTES else 1


def _prepare(op: Attention, platform: Platform) -> Runner:
    return forward_call(
        op,
        refusing_if_compiled_out(torch.ops.flash_attn_3.fwd),
        is_causal=op.causal,
        window_size_left=op.window_left,
        window_size_right=op.window_right,
        num_splits=_splits(op),
    )


PROVIDER = Provider(
    "fa3",
    "FlashAttention 3",
    {Attention: Implementation(_prepare, (*SHARED_RULES, _limits), (key_counts_cost,), SHARED_OPTIONS)},
    H100,
    _load,
)
