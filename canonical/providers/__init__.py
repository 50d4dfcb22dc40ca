"""One module per provider. The names here are all that a provider of your own needs."""

from infinishim.canonical.limits import attention_limits, cache_write_limits
from infinishim.canonical.providers.provider import Implementation, Provider
from infinishim.core.errors import ProviderRefusedError
from infinishim.core.platform import Platform
from infinishim.core.reasons import Reason
from infinishim.core.views import viewer
from infinishim.kernels.attention import Attention
from infinishim.kernels.cache_write import CacheWrite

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
