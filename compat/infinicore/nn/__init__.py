"""Stands in for `infinicore.nn`, of which only `functional` is in scope."""

from .._scope import out_of_scope
from . import functional

__all__ = ["functional"]
__getattr__ = out_of_scope("infinicore.nn")
