"""Iluvatar's CoreX devices, on the shared Triton kernels. `kernels/profiles.py` has their launch limits."""

from infinishim.canonical.providers.native import load_triton, triton_implementations
from infinishim.canonical.providers.provider import Provider
from infinishim.canonical.providers.rules import runs_on
from infinishim.core.platform import Platform

# Capability is that of an MR-V100. The sizes are modest guesses: a real device reports its own.
_PLATFORM = Platform("iluvatar", "cuda", (7, 1), multiprocessors=16, shared_memory=48 * 1024, triton=True)

PROVIDER = Provider(
    "iluvatar",
    "infinishim's Triton kernels, within CoreX's launch limits",
    triton_implementations(runs_on("iluvatar")),
    _PLATFORM,
    load_triton,
)
