"""Where calls go and why: the policy, decisions, errors and warnings."""

import importlib
from typing import TYPE_CHECKING, Any

from infinishim.core.decision import Decision
from infinishim.core.errors import (
    InfiniLMDeprecationWarning,
    InvalidCallError,
    LegacyFallbackWarning,
    NoProviderError,
    VerificationError,
    VerificationWarning,
)
from infinishim.core.reasons import Reason

if TYPE_CHECKING:
    from infinishim.routing.explaining import explain
    from infinishim.routing.settings import configure, policy

__all__ = [
    "Decision",
    "InfiniLMDeprecationWarning",
    "InvalidCallError",
    "LegacyFallbackWarning",
    "NoProviderError",
    "Reason",
    "VerificationError",
    "VerificationWarning",
    "configure",
    "explain",
    "policy",
]

# These need torch. The audit reads the catalogue and ledgers from this package, and must not wait for it.
_LAZY = {"explain": ".explaining", "configure": ".settings", "policy": ".settings"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_LAZY[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
