"""The suite behind `infinishim info --check`: hold a provider to the reference and to what it declares."""

from infinishim.canonical.conformance.availability import obstacles
from infinishim.canonical.conformance.cases import CASES
from infinishim.canonical.conformance.checking import Result, check

__all__ = ["CASES", "Result", "check", "obstacles"]
