"""Linear attention: the causal convolution, the gates and the gated delta rule, on pools of states."""

from .operation import CausalConv, ChunkedDeltaRule, Gating, RecurrentDeltaRule, Requests

__all__ = ["CausalConv", "ChunkedDeltaRule", "Gating", "RecurrentDeltaRule", "Requests"]
