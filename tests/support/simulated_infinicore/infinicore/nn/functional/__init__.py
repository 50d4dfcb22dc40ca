from .rope import RopeAlgo, rope


def causal_conv1d(qkv, conv_state, weight):
    raise NotImplementedError


__all__ = ["RopeAlgo", "causal_conv1d", "rope"]
