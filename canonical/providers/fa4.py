"""FlashAttention 4, through its private forward function: the public one cannot write into a given `out`."""

import importlib
import importlib.metadata
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from infinishim.canonical.providers.fa3_and_fa4 import SHARED_OPTIONS, SHARED_RULES, forward_call, head_sizes_refused
from infinishim.canonical.providers.key_counts import key_counts_cost
from infinishim.canonical.providers.provider import Implementation, Provider
from infinishim.canonical.providers.rules import nan_leak
from infinishim.core.errors import ProviderRefusedError
from infinishim.core.platform import H100, Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import Runner
from infinishim.kernels.attention import Attention


def _forward() -> Callable[..., Any]:
    return importlib.import_module("flash_attn.cute.interface")._flash_attn_fwd


def _load() -> str:
    # `flash_attn.cute` importing proves nothing: FlashAttention 2.8 ships an old copy under that name.
    try:
        version = importlib.metadata.version("flash-attn-4")
    except importlib.metadata.PackageNotFoundError:
        raise ModuleNotFoundError(name="flash-attn-4") from None
    if not {"max_seqlen_q", "page_table", "out"} <= inspect.signature(_forward()).parameters.keys():
        raise ImportError("flash-attn 2 has overwritten flash_attn/cute; install flash-attn-4 again, after it")
    return f"flash-attn-4 {version}"


def _head_sizes(op: Attention, platform: Platform) -> Iterator[Reason]:
    sizes = op.head_dim, op.value_dim
    if platform.capability[0] in (10, 11):
        if max(sizes) > 128 and sizes not in ((192, 128), (256, 256)):
            yield head_sizes_refused(op, "sizes up to 128, or 192 and 128, or 256 and 256")
    elif max(sizes) > 256:
        yield head_sizes_refused(op, "sizes up to 256")
    if op.table is not None and any(size % 16 for size in sizes):
        yield head_sizes_refused(op, "multiples of 16 with a paged cache")


def _leak(op: Attention, platform: Platform) -> Iterator[Reason]:
    """On Hopper it loads a page whole only if that is exactly one tile of keys, and other pages row by row."""
    tiles = (128, 144) if op.head_dim <= 128 else (64, 80, 96, 112, 128)
    if op.page_size is None:
        yield nan_leak("it loads whole tiles of a dense cache")
    elif op.page_size in tiles or platform.capability != (9, 0):
        yield nan_leak(f"it may load pages of {op.page_size} tokens whole")


def _prepare(op: Attention, platform: Platform) -> Runner:
    forward, device = _forward(), torch.device(op.q.device).index

    def call(*args: Any, **kwargs: Any) -> None:
        try:
            if device is None or torch.cuda.current_device() == device:
                forward(*args, **kwargs)
            else:  # it launches on the current device, whatever the tensors'
                with torch.cuda.device(device):
                    forward(*args, **kwargs)
        except (AssertionError, NotImplementedError, ValueError) as error:  # its checks, all before the launch
            raise ProviderRefusedError(str(error) or type(error).__name__) from error

    return forward_call(
        op,
        call,
        causal=op.causal,
        window_size_left=None if op.window_left < 0 else op.window_left,
        window_size_right=None if op.window_right <= 0 else op.window_right,
        num_splits=0 if op.is_decode else 1,
    )


PROVIDER = Provider(
    "fa4",
    "FlashAttention 4",
    {Attention: Implementation(_prepare, (*SHARED_RULES, _head_sizes, _leak), (key_counts_cost,), SHARED_OPTIONS)},
    H100,
    _load,
    verified="H100",
)
