"""Find the sites that a C++ call may have come from, when only the calling function's name was recorded."""

import re
from collections import defaultdict
from collections.abc import Iterable

from infinishim.audit.model import Site
from infinishim.audit.scan.cpp import CppFinding
from infinishim.routing.ledger.records import Record

_NOISE = re.compile(r"\(anonymous namespace\)::|\[abi:\w+\]|<[^<>]*>")


def _function(symbol: str) -> tuple[str, ...]:
    """Of a demangled name, without its type, template arguments, parameters or lambdas."""
    changes = 1
    while changes:
        symbol, changes = _NOISE.subn("", symbol)
    return tuple(symbol.partition("(")[0].rpartition(" ")[2].split("::"))


def _fits(written: tuple[str, ...], function: tuple[str, ...]) -> bool:
    """A definition need not spell the class around it, nor a namespace that it has opened."""
    words = iter(function)
    return all(word in words for word in written)


class Symbols:
    def __init__(self, sites: Iterable[Site]) -> None:
        self._sites = defaultdict(list)
        for site in sites:
            if isinstance(site.finding, CppFinding) and site.finding.function and site.use == "call":
                self._sites[site.entry.qualified, site.finding.function[-1]].append((site.finding.function, site))

    def sites_of(self, record: Record) -> list[Site]:
        """The calls of its operator in the definitions that spell the most of its function's name."""
        function = _function(record.symbol)
        fitting = [
            each for each in self._sites.get((record.call.operator, function[-1]), ()) if _fits(each[0], function)
        ]
        longest = max((len(written) for written, _ in fitting), default=0)
        return [site for written, site in fitting if len(written) == longest]
