"""Linear attention. These names are here to stay, so they have providers and no legacy route."""

from infinishim.canonical.contracts import linear
from infinishim.routing.catalogue import FUNCTIONAL
from infinishim.routing.route import Route

CAUSAL_CONV1D = Route(f"{FUNCTIONAL}.causal_conv1d", linear.causal_conv1d)
RECURRENT_GATED_DELTA_RULE = Route(f"{FUNCTIONAL}.recurrent_gated_delta_rule", linear.recurrent_gated_delta_rule)
CHUNK_GATED_DELTA_RULE = Route(f"{FUNCTIONAL}.chunk_gated_delta_rule", linear.chunk_gated_delta_rule)
GATING = Route(f"{FUNCTIONAL}.fused_gated_delta_net_gating", linear.fused_gated_delta_net_gating)
