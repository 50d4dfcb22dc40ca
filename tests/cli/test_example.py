"""examples/generate.py, held to transformers' own attention."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

from infinishim.compat import install, uninstall
from support import DEVICE

PATH = Path(__file__).parents[2] / "examples" / "generate.py"


@pytest.fixture(scope="module")
def example():
    install()
    yield runpy.run_path(str(PATH))
    uninstall()


@pytest.fixture(scope="module", params=["random", "pretrained"])
def model(request, example):
    if request.param == "random":
        return example["random_model"]().to(DEVICE)
    model, tokenizer = example["load"](example["MODEL"], random_weights=False)
    if tokenizer is None:
        pytest.skip("the pretrained model cannot be downloaded")
    return model.to(DEVICE, torch.float32)


@pytest.mark.parametrize(
    ("index_dtype", "page_size", "route"), [(torch.int32, 16, "canonical"), (torch.int64, 3, "legacy")]
)
def test_logits_match_transformers(example, model, index_dtype, page_size, route, ledger):
    prompts = [torch.randint(3, 250, (length,)).tolist() for length in (19, 2, 7)]
    logits = torch.stack(list(example["generate"](model, prompts, 3, page_size, index_dtype)), dim=1)
    for prompt, ours in zip(prompts, logits, strict=True):
        with torch.inference_mode():
            theirs = model(torch.tensor([prompt + ours[:-1].argmax(-1).tolist()], device=DEVICE)).logits[0, -3:]
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    assert {record.decision.route for record in ledger() if "attention" in record.call.operator} == {route}


def test_says_so_when_it_falls_back_to_random_weights(example, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        sys, "argv", ["generate.py", "--model", str(tmp_path / "absent"), "--max-new-tokens", "2", "Hi"]
    )
    example["main"]()
    captured = capsys.readouterr()
    assert "seeded random weights, because" in captured.err
    assert captured.out.startswith("> Hi\n[")
