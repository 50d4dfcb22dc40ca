"""A whole provider: paged decode on the CPU. `paged_decode` stands where a vendor's kernel would."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from infinishim.canonical.providers import (
    Attention,
    Implementation,
    Platform,
    Provider,
    Reason,
    attention_limits,
    viewer,
)


def paged_decode(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, out: Tensor, scale: float) -> None:
    """q and out are (batch, 1, heads, size); k and v are (blocks, block_size, kv_heads, size)."""
    for row, length in enumerate(lengths.tolist()):
        pages = table[row, : -(-length // k.shape[1])]
        keys, values = (cache[pages].flatten(0, 1)[:length].transpose(0, 1) for cache in (k, v))
        result = scaled_dot_product_attention(q[row].transpose(0, 1), keys, values, scale=scale, enable_gqa=True)
        out[row] = result.transpose(0, 1) if length else 0


def rules(op: Attention, platform: Platform) -> Iterator[Reason]:
    if platform.vendor != "cpu":
        yield Reason("device", f"the device is {platform.vendor}; needs cpu", "run on the CPU")
    if not op.is_decode or op.table is None or op.kv_lens is None:
        yield Reason("feature", "the call is not paged decode; needs to be", "choose another provider")


def costs(op: Attention, platform: Platform) -> Iterator[Reason]:
    yield Reason("copy", "gathers each sequence's pages")


def prepare(op: Attention, platform: Platform) -> Callable[[Sequence[object]], None]:
    tensors = viewer(op.q, op.k, op.v, op.table, op.kv_lens, op.out)
    return lambda args: paged_decode(*tensors(args), scale=op.scale)


def load() -> str:
    """A real provider imports its vendor's package here, not at the top."""
    return f"torch {torch.__version__}"


PROVIDER = Provider(
    name="example",
    summary="paged decode, a sequence at a time",
    implementations={Attention: Implementation(prepare, (attention_limits, rules), (costs,), options=["window_right"])},
    platform=Platform("cpu", "cpu"),
    load=load,
)
