"""Find the caller's line, and warn there once."""

import os
import warnings
from collections.abc import Hashable
from types import FrameType
from typing import NamedTuple

from infinishim.core.decision import Decision
from infinishim.core.errors import InfiniLMDeprecationWarning, LegacyFallbackWarning
from infinishim.core.policy import BY_FIXTURE
from infinishim.routing.catalogue import Entry

_warned: dict[Hashable, object] = {}


class Caller(NamedTuple):
    path: str
    line: int
    module: str | None = None


def caller_of(frame: FrameType) -> Caller:
    return Caller(_absolute(frame.f_code.co_filename), frame.f_lineno or 0, frame.f_globals.get("__name__"))


def caller_named(name: str) -> Caller:
    """The site that a compiled graph knows as "path:line"."""
    path, _, line = name.rpartition(":")
    return Caller(_absolute(path), int(line))


def _absolute(path: str) -> str:
    return path if path.startswith("<") else os.path.abspath(path)


def warn_at(site: Caller, entry: Entry, decision: Decision) -> None:
    """Give the warnings that this site has not had yet."""
    if entry.kind == "deprecated":
        advice = f"use {entry.replacement}" if entry.replacement else "it has no canonical replacement yet"
        message = f"{entry.name} is deprecated; {advice}. Run `infinishim audit` to list remaining calls."
        _once(site, entry.qualified, InfiniLMDeprecationWarning, message)
    if decision.route == "legacy" and BY_FIXTURE not in decision.reasons:
        codes = frozenset(reason.code for reason in decision.reasons)
        why = " ".join(f"{reason}." for reason in decision.reasons)
        remedy = "; ".join(dict.fromkeys(reason.remedy for reason in decision.reasons if reason.remedy))
        message = f"{entry.name} ran on the legacy implementation: {why}" + (f" Remedy: {remedy}." if remedy else "")
        _once(site, (entry.qualified, codes), LegacyFallbackWarning, message)


def _once(site: Caller, about: Hashable, category: type[Warning], message: str) -> None:
    key, claim = (site.path, site.line, about), object()
    if _warned.setdefault(key, claim) is claim:  # atomic, so that one of several threads warns
        try:
            warnings.warn_explicit(message, category, site.path, site.line, site.module or site.path)
        except Warning:  # a filter made it an error, which the next call must get too
            _warned.pop(key, None)
            raise
