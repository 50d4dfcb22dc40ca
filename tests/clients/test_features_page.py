"""The examples of docs/features.md, run in order."""

import re
from pathlib import Path

import torch

from support.reference import attend

PAGE = (Path(__file__).parents[2] / "docs" / "features.md").read_text(encoding="utf-8")


def test_the_examples_run_and_the_fp8_one_is_near_attention_over_the_uncoded_keys():
    first, *others = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(first, names := {})
    expected = attend(names["q"][0], names["k"], names["v"], scale=64**-0.5)[0]
    torch.testing.assert_close(names["out"][0].double(), expected, atol=0.1, rtol=0.1)
    for example in others:
        exec(example, names)
    assert names["out"].shape == (1, 1, 16, 512)
