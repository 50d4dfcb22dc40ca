"""Scatter new keys and values into a paged cache."""

from infinishim.kernels.cache_write.operation import CacheWrite

__all__ = ["CacheWrite"]
