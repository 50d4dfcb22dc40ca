"""Rewrite C++ calls of `infini::ops`, or say what to write in their place. Needs no compiler."""

from infinishim.audit.codemod.cpp.advice import advice_for
from infinishim.audit.codemod.cpp.rewriter import CppRewriter

__all__ = ["CppRewriter", "advice_for"]
