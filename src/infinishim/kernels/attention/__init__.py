"""Forward attention over paged, dense and packed keys and values."""

from infinishim.kernels.attention.operation import Attention

__all__ = ["Attention"]
