"""Stands in for `infinicore.nn.functional`."""

from ..._scope import out_of_scope
from .linear_attention import (
    causal_conv1d,
    chunk_gated_delta_rule,
    fused_gated_delta_net_gating,
    recurrent_gated_delta_rule,
)
from .random_sample import random_sample
from .rope import RopeAlgo, rope

__all__ = [
    "RopeAlgo",
    "causal_conv1d",
    "chunk_gated_delta_rule",
    "fused_gated_delta_net_gating",
    "random_sample",
    "recurrent_gated_delta_rule",
    "rope",
]
__getattr__ = out_of_scope("infinicore.nn.functional")
