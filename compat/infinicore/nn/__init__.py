"""Stands in for `infinicore.nn`."""

from infinishim.compat.infinicore._scope import out_of_scope
from infinishim.compat.infinicore.nn import functional
from infinishim.compat.infinicore.nn.layers import Embedding, Linear, RMSNorm, RoPE
from infinishim.compat.infinicore.nn.module import Module, ModuleList, Parameter

__all__ = ["Embedding", "Linear", "Module", "ModuleList", "Parameter", "RMSNorm", "RoPE", "functional"]
__getattr__ = out_of_scope("infinicore.nn")
