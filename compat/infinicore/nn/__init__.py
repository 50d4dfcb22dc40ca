"""Stands in for `infinicore.nn`, of which only `functional` is in scope."""

from infinishim.compat.infinicore._scope import out_of_scope
from infinishim.compat.infinicore.nn import functional

__all__ = ["functional"]
__getattr__ = out_of_scope("infinicore.nn")
