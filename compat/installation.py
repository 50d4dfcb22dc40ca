"""Make plain `import infini.ops` and `import infinicore` go through the router."""

import sys

from infinishim.compat import aliases, children, wrapping
from infinishim.compat.finder import Finder

_FINDER = Finder()


def install() -> None:
    """Route `infini.ops` and `infinicore`, whether they are imported before or after. Idempotent.

    A package that is absent resolves to its stand-in. Of one that is installed, only the legacy operators
    are wrapped, and its own kernels become their fallback.
    """
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    wrapping.start()


def uninstall() -> None:
    """Undo `install`. Child processes that start from now on are left alone too."""
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
    wrapping.stop()
    aliases.remove()
    children.uninstall_in_children()
