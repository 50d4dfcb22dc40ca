"""A simulator of a small InfiniCore build. It logs its calls, and works on a stream of its own."""

from . import nn
from .ops.paged_attention import paged_attention
from .ops.paged_caching import paged_caching
from .runtime import *  # noqa: F403


def matmul(a, b):
    raise NotImplementedError


__all__ = ["matmul", "nn", "paged_attention", "paged_caching"]
