from .random_sample import random_sample
from .rope import RopeAlgo, rope


def causal_conv1d(qkv, conv_state, weight):
    raise NotImplementedError


__all__ = ["RopeAlgo", "causal_conv1d", "random_sample", "rope"]
