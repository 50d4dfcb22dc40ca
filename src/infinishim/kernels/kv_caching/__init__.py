"""Append new keys and values to a dense cache."""

from infinishim.kernels.kv_caching.operation import DenseWrite

__all__ = ["DenseWrite"]
