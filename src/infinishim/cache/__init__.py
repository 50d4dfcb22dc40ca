"""Paged keys and values beside linear-attention state, and how much of both fits. Planning needs no torch."""

from typing import TYPE_CHECKING, Any

from infinishim.cache.capacity import Capacity, plan_capacity

if TYPE_CHECKING:
    from infinishim.cache.hybrid import CacheFullError, HybridCache, Step

__all__ = ["CacheFullError", "Capacity", "HybridCache", "Step", "plan_capacity"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from infinishim.cache import hybrid

    return getattr(hybrid, name)
