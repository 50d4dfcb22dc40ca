"""Let a kernel start while the one before it in the stream still runs (programmatic dependent launch)."""

import triton
import triton.language as tl

from infinishim.core.platform import Platform
from infinishim.kernels.launch import TRITON_VERSION
from infinishim.kernels.profiles import profile_of


def early_launch_options(platform: Platform) -> dict[str, bool]:
    """The launch options that turn it on; none where it is unavailable."""
    available = platform.capability >= (9, 0) and TRITON_VERSION >= (3, 6) and not profile_of(platform).portable
    return {"launch_pdl": True} if available else {}


@triton.jit
def await_earlier_kernels(EARLY: tl.constexpr) -> None:
    """Until this returns, an overlapping kernel may write nothing and trust nothing that it reads."""
    if EARLY:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def release_later_kernels(EARLY: tl.constexpr) -> None:
    """Let the next kernel start, if it asked to overlap. It still has to wait for this one's results."""
    if EARLY:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
