"""Forward attention over paged, dense and packed keys and values."""

from .operation import Attention

__all__ = ["Attention"]
