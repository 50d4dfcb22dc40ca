"""Make plain `import infini.ops` and `import infinicore` go through the router."""

import sys

from infinishim.compat import aliases, children, flash_attn_finder, wrapping
from infinishim.compat.finder import Finder

_FINDER = Finder()


def install(*, flash_attn: bool = False) -> None:
    """Route `infini.ops` and `infinicore`, whether they are imported before or after. Idempotent.

    A package that is absent resolves to its stand-in. Of one that is installed, only the legacy operators
    are wrapped, and its own kernels become their fallback.

    Args:
        flash_attn: Also answer `import flash_attn` with the forward-only stand-in, installed or not.
    """
    if flash_attn:
        flash_attn_finder.start()
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    wrapping.start()


def uninstall() -> None:
    """Undo `install`. Child processes that start from now on are left alone too."""
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
    wrapping.stop()
    aliases.remove()
    flash_attn_finder.stop()
    children.uninstall_in_children()
