"""Scatter new keys and values into a paged cache."""

from .operation import CacheWrite

__all__ = ["CacheWrite"]
