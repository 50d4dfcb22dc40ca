"""Route InfiniTensor's legacy `*_infinilm` operators to canonical, FlashAttention-style ones."""

__version__ = "0.2.0"
