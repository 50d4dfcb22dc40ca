"""Stands in for `infinicore.nn.functional`."""

from infinishim.compat.infinicore._scope import out_of_scope
from infinishim.compat.infinicore.nn.functional.layers import causal_softmax, embedding, linear, rms_norm, silu
from infinishim.compat.infinicore.nn.functional.linear_attention import (
    causal_conv1d,
    chunk_gated_delta_rule,
    fused_gated_delta_net_gating,
    recurrent_gated_delta_rule,
)
from infinishim.compat.infinicore.nn.functional.random_sample import random_sample
from infinishim.compat.infinicore.nn.functional.rope import RopeAlgo, rope

__all__ = [
    "RopeAlgo",
    "causal_conv1d",
    "causal_softmax",
    "chunk_gated_delta_rule",
    "embedding",
    "fused_gated_delta_net_gating",
    "linear",
    "random_sample",
    "recurrent_gated_delta_rule",
    "rms_norm",
    "rope",
    "silu",
]
__getattr__ = out_of_scope("infinicore.nn.functional")
