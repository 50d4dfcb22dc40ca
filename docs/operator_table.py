"""Rewrite the table in operators.md from the catalogue: `python docs/operator_table.py`."""

import re
from pathlib import Path

from infinishim.routing.catalogue import ENTRIES

PAGE = Path(__file__).with_name("operators.md")


def table() -> str:
    rows = [("Legacy name", "Replacement", "Routes to it", "Traps"), ("---",) * 4]
    for entry in ENTRIES:
        if entry.kind != "current":
            name = entry.name if entry.kind == "deprecated" else entry.qualified
            replacement = f"`{entry.replacement}`" if entry.replacement else "none"
            rows.append((f"`{name}`", replacement, entry.routes, entry.traps))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def refreshed(page: str) -> str:
    """The page with a current table in place of its first."""
    before, after = re.split(r"(?m)(?:^\|.*\n)+", page, maxsplit=1)
    return before + table() + after


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
