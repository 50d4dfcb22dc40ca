"""The sites of one C++ file."""

from infinishim.audit.codemod.cpp_advice import cpp_advice
from infinishim.audit.codemod.outcome import Edit, Options, Outcome
from infinishim.audit.model import Site
from infinishim.audit.scan import File
from infinishim.core.reasons import Reason

_CPP = Reason("c++", "only Python is rewritten")


def rewrite(file: File, text: str, sites: list[Site], options: Options) -> tuple[list[Edit], list[Outcome]]:
    return [], [Outcome(site, (_CPP,), cpp_advice(site.entry) if site.entry.replacement else "") for site in sites]
