"""One module per provider. The names here are all that a provider of your own needs."""

from ...core.errors import ProviderRefusedError
from ...core.platform import Platform
from ...core.reasons import Reason
from ...core.views import viewer
from ...kernels.attention import Attention
from ...kernels.cache_write import CacheWrite
from ..limits import attention_limits, cache_write_limits
from .provider import Implementation, Provider

__all__ = [
    "Attention",
    "CacheWrite",
    "Implementation",
    "Platform",
    "Provider",
    "ProviderRefusedError",
    "Reason",
    "attention_limits",
    "cache_write_limits",
    "viewer",
]
