"""Linear attention: the causal convolution, the gates and the gated delta rule, on pools of states."""

from infinishim.kernels.linear.operation import CausalConv, ChunkedDeltaRule, Gating, RecurrentDeltaRule
from infinishim.kernels.linear.problem import Requests

__all__ = ["CausalConv", "ChunkedDeltaRule", "Gating", "RecurrentDeltaRule", "Requests"]
