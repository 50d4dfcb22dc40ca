"""Append new keys and values to a dense cache."""

from .operation import DenseWrite

__all__ = ["DenseWrite"]
