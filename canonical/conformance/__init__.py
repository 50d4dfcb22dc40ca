"""The suite behind `infinishim info --check`: hold a provider to the reference and to what it declares."""

from .availability import obstacles
from .cases import CASES
from .checking import Result, check

__all__ = ["CASES", "Result", "check", "obstacles"]
