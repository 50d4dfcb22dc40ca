"""Rewrite the tables that come from the source: `python docs/tables.py`."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from infinishim.core.reasons import CALL_CODES, COST_CODES, SITE_CODES
from infinishim.routing.catalogue import ENTRIES


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (headings, ("---",) * len(headings), *rows))


def _operators() -> str:
    rows = []
    for entry in ENTRIES:
        if entry.kind != "current":
            name = entry.name if entry.kind == "deprecated" else entry.qualified
            replacement = f"`{entry.replacement}`" if entry.replacement else "none"
            rows.append((f"`{name}`", replacement, entry.routes, entry.traps))
    return _table(("Legacy name", "Replacement", "Routes to it", "Traps"), rows)


def _codes(subject: str, codes: dict[str, str]) -> str:
    return _table(("Code", subject), ((f"`{code}`", meaning) for code, meaning in codes.items()))


PAGES = {
    Path(__file__).with_name("operators.md"): [_operators()],
    Path(__file__).with_name("reasons.md"): [
        _codes("The call", CALL_CODES),
        _codes("The implementation", COST_CODES),
        _codes("The site", SITE_CODES),
    ],
}
"""Each page's first tables."""


def refreshed(page: Path) -> str:
    tables = iter(PAGES[page])
    return re.sub(r"(?m)(?:^\|.*\n)+", lambda old: next(tables, old[0]), page.read_text(encoding="utf-8"))


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(refreshed(page), encoding="utf-8")
