import re
from pathlib import Path

import torch

from support.reference import assert_matches, attend

PAGE = (Path(__file__).parents[1] / "docs" / "first-call.md").read_text(encoding="utf-8")


def test_first_call_of_the_docs_is_right_and_prints_what_the_page_shows(capsys):
    program, shown = re.search(r"```python\n(.*?)```\n\n```text\n(.*?)```", PAGE, re.DOTALL).groups()
    names = {}
    exec(program, names)
    assert capsys.readouterr().out == shown
    assert names["out"].dtype == torch.float32
    assert_matches(names["out"], attend(names["q"], names["k"], names["v"], scale=64**-0.5)[0])
