"""Rules that several providers share."""

from collections.abc import Iterator
from typing import Any

from infinishim.canonical.providers.provider import Rule
from infinishim.core.options import unsupported
from infinishim.core.platform import Platform
from infinishim.core.reasons import Reason
from infinishim.kernels.attention import Attention


def runs_on(vendor: str, capability: tuple[int, int] = (0, 0)) -> Rule:
    """The device must be this vendor's, with at least this compute capability."""

    def rule(op: Any, platform: Platform) -> Iterator[Reason]:
        if platform.vendor != vendor:
            yield Reason("device", f"the device is {platform.vendor}; needs {vendor}", f"run on {vendor} hardware")
        elif platform.capability < capability:
            seen, needed = ("{}.{}".format(*version) for version in (platform.capability, capability))
            yield Reason("device", f"compute capability is {seen}; needs {needed} or later", "use a newer GPU")

    return rule


def block_size_multiple(multiple: int) -> Rule:
    def rule(op: Attention, platform: Platform) -> Iterator[Reason]:
        if op.page_size and op.page_size % multiple:
            yield Reason(
                "block-size",
                f"block size is {op.page_size}; needs a multiple of {multiple}",
                f"allocate the cache with block_size={-(-op.page_size // multiple) * multiple}",
            )

    return rule


def head_dim_multiple(multiple: int) -> Rule:
    def rule(op: Attention, platform: Platform) -> Iterator[Reason]:
        for size in sorted({op.head_dim, op.value_dim}):
            if size % multiple:
                yield Reason(
                    "head-dim",
                    f"head size is {size}; needs a multiple of {multiple}",
                    f"pad the heads to a multiple of {multiple}",
                )

    return rule


def half_precision(op: Attention, platform: Platform) -> Iterator[Reason]:
    if op.q.dtype not in ("float16", "bfloat16"):
        yield Reason("dtype", f"{op.q.name} is {op.q.dtype}; needs float16 or bfloat16", "run in float16 or bfloat16")


def aligned(op: Attention, platform: Platform) -> Iterator[Reason]:
    for spec in op.data:
        if not spec.is_aligned:
            yield Reason(
                "alignment",
                f"{spec.name} starts {spec.misalignment} bytes past a 16-byte boundary and has strides "
                f"{spec.strides}; needs every row to start on one",
                "slice and allocate in multiples of 16 bytes",
            )


def lse_copy(op: Attention, platform: Platform) -> Iterator[Reason]:
    if op.lse is not None:
        yield Reason("copy", f"copies the log-sum-exp into {op.lse.name}")


def positive_scale(op: Attention, platform: Platform) -> Iterator[Reason]:
    if op.scale <= 0:
        yield unsupported("a scale that is not positive")


def nan_leak(cause: str) -> Reason:
    return Reason(
        "nan-leak",
        f"{cause}, so a NaN in an unused slot can reach the output; needs finite_cache=True",
        "zero the cache when allocating it, and set finite_cache=True",
    )
