"""What legacy callers import: upstream's names, argument orders and defaults. Importing this needs no torch."""

from infinishim.compat.installation import install, uninstall

__all__ = ["install", "uninstall"]
