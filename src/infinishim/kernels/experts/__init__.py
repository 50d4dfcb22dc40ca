"""Choose each token's experts."""

from infinishim.kernels.experts.operation import top_experts

__all__ = ["top_experts"]
