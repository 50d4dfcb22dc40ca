"""FlashAttention 3, through its torch operator: the public functions cannot write into a given `out`."""

import importlib
import math
from collections.abc import Iterator

import torch

from infinishim.canonical.providers.fa3_and_fa4 import SHARED_OPTIONS, SHARED_RULES, forward_call, head_sizes_refused
from infinishim.canonical.providers.key_counts import key_counts_cost
from infinishim.canonical.providers.provider import Implementation, Provider, refusing_if_compiled_out
from infinishim.canonical.providers.rules import nan_leak
from infinishim.core.errors import ProviderRefusedError
from infinishim.core.platform import H100, Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import Arguments, Runner
from infinishim.kernels.attention import Attention

_MAX_SPLITS = 256
_MAX_CHOSEN_SPLITS = 128
_SCRATCH_BYTES = 128 << 20
_TILE_ROWS = 128
_KEYS_PER_SPLIT = 512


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
    elif op.table is not None and keys <= 64 < values <= 192:
        # It fits pages to the tiles of one kernel and then runs another, whose tiles cross them.
        yield head_sizes_refused(op, "values of up to 64 or over 192 with such keys in a paged cache")
    # Which paged calls load whole tiles depends on tile sizes that vary with the build, so any may.
    yield nan_leak("it loads whole tiles of values")


def _left_out() -> set[str]:
    """What the installed build was compiled without, as its switches name it: "SM8x", "HDIM64" and so on."""
    try:
        switches = importlib.import_module("flash_attn_config").CONFIG["build_flags"]
    except ModuleNotFoundError:  # early builds keep no record
        return set()
    return {name.partition("_DISABLE_")[2] for name, is_set in switches.items() if is_set}


def _assumed(op: Attention, platform: Platform) -> set[str]:
    """The kernels whose lack a build does not report: it ends the process, or runs one of another size."""
    kernels = {"SM8x"} if platform.capability < (9, 0) else set()
    if op.head_dim <= 64 < op.value_dim:
        return kernels | {"HDIM64", "HDIMDIFF64"}
    if op.value_dim <= 128 < op.head_dim:
        return kernels | {"HDIM192", "HDIMDIFF192"}
    return kernels


def _splits(op: Attention, platform: Platform) -> int:
    """The most pieces for a sequence's keys, each of which costs a float32 copy of all of `out`.

    0 leaves it to FlashAttention, which allows every sequence as many as would fill the GPU with one alone.
    """
    affordable = max(1, _SCRATCH_BYTES // (4 * op.query_tokens * op.heads * op.value_dim))
    if op.num_splits:
        return min(op.num_splits, affordable, _MAX_SPLITS)
    if affordable >= _MAX_CHOSEN_SPLITS:
        return 0
    queries = op.q.shape[1] if op.cu_q is None else min(op.max_q or op.query_tokens, op.query_tokens)
    tiles = op.kv_heads * math.ceil(queries * op.group / _TILE_ROWS)
    if op.cu_q is None and op.kv_lens is None:  # given no lengths, it uses every piece that it is allowed
        tiles *= op.batch
    keys = min(op.max_k or op.capacity, op.capacity)
    return max(1, min(affordable, platform.multiprocessors // tiles, keys // _KEYS_PER_SPLIT))


def _prepare(op: Attention, platform: Platform) -> Runner:
    left_out = _left_out()
    if missing := sorted(_assumed(op, platform) & left_out):

        def refuse(args: Arguments) -> None:
            raise ProviderRefusedError(f"this build lacks the kernels {', '.join(missing)}; needs one with them")

        return refuse
    return forward_call(
        op,
        refusing_if_compiled_out(torch.ops.flash_attn_3.fwd),
        is_causal=op.causal,
        window_size_left=op.window_left,
        window_size_right=op.window_right,
        num_splits=1 if "SPLIT" in left_out else _splits(op, platform),
    )


PROVIDER = Provider(
    "fa3",
    "FlashAttention 3",
    {Attention: Implementation(_prepare, (*SHARED_RULES, _limits), (key_counts_cost,), SHARED_OPTIONS)},
    H100,
    _load,
    verified="H200",
)
