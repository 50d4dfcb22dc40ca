import ast
import runpy
from pathlib import Path

import pytest

from infinishim.core.reasons import CALL_CODES, COST_CODES, SITE_CODES

ROOT = Path(__file__).parents[1]
SCRIPT = runpy.run_path(str(ROOT / "docs" / "tables.py"))
TAKES_A_CODE = {"Reason": 0, "decline": 0, "note": 0, "unsupported": 1, "option": 2}


@pytest.mark.parametrize("page", SCRIPT["PAGES"], ids=lambda page: page.name)
def test_page_has_the_current_tables(page):
    text = page.read_text(encoding="utf-8")
    assert text == SCRIPT["refreshed"](page), "run `python docs/tables.py`"
    assert all(table in text for table in SCRIPT["PAGES"][page])


def test_the_source_gives_every_declared_reason_code_and_no_other():
    given = {"feature"}
    for folder in ("src/infinishim", "canonical", "compat", "legacy", "routing"):
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                at = TAKES_A_CODE.get(getattr(getattr(node, "func", None), "id", None))
                if at is not None:
                    given.update(arg.value for arg in node.args[at : at + 1] if isinstance(arg, ast.Constant))
    assert given == {*CALL_CODES, *COST_CODES, *SITE_CODES}
