"""Find the code that called the library."""

from types import FrameType

_ON_THE_WAY = (
    "infinishim.compat", "infinishim.routing", "infinishim.canonical", "infinishim.legacy",
    "infinishim.dispatch", "wrapt.",
)  # fmt: skip


def callers_frame(frame: FrameType) -> tuple[FrameType, int]:
    """`frame`, or the nearest frame above it that is not the shim's own, and how many frames up that is."""
    skipped = 0
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith(_ON_THE_WAY):
        frame, skipped = frame.f_back, skipped + 1
    return frame, skipped
