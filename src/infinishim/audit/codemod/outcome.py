"""What the rewriter of each language is told, and what it answers."""

from typing import NamedTuple

from infinishim.audit.model import Site
from infinishim.core.reasons import Reason


class Options(NamedTuple):
    guard: bool = False
    """A C++ attention call becomes a test of its layout."""
    platform: str | None = None
    """The one whose build of upstream must have each replacement."""
    unsafe_fixes: bool = False
    """Rewrites may change results."""


class Edit(NamedTuple):
    start: int
    end: int
    text: str


class Outcome(NamedTuple):
    site: Site
    reasons: tuple[Reason, ...] = ()
    """Why the site is left alone; none if it is rewritten."""
    note: str = ""
    """On the rewrite, or on how to make it by hand."""
    replacement: str = ""
    """What to say that it becomes, if not the catalogue's successor."""
