import runpy
from pathlib import Path

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "operator_table.py"))


def test_documented_table_matches_the_catalogue():
    page = SCRIPT["PAGE"].read_text(encoding="utf-8")
    assert SCRIPT["refreshed"](page) == page, "run `python docs/operator_table.py`"


def test_edited_table_is_seen_to_be_stale():
    edited = SCRIPT["PAGE"].read_text(encoding="utf-8").replace("swap places", "keep their places")
    assert SCRIPT["refreshed"](edited) != edited
