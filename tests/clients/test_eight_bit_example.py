"""examples/eight_bit_cache.py on a small model with random weights, held to transformers' own attention."""

import runpy
from pathlib import Path

import pytest
import torch

from support import DEVICE

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("per_tensor", [False, True])
def test_half_the_memory_gives_nearly_the_same_model(per_tensor):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "eight_bit_cache.py"))
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=256, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, initializer_range=0.05,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config).to(DEVICE, torch.float16).eval()
    tokens = torch.randint(64, (1, 24), device=DEVICE)
    with torch.no_grad():
        theirs = model(tokens)
    model.set_attn_implementation("own_cache")
    text, caches = tokens[0].tolist(), example["caches"](model, list(range(64)), 512, per_tensor)
    for cache, share, tolerance in zip(caches, (1, 0.5, 0.5), (0.005, 0.08, 0.04), strict=True):
        assert cache.bytes / caches[0].bytes == pytest.approx(share, abs=0.001)
        ours = torch.cat([example["forward"](model, cache, part) for part in (text[:22], text[22:23], text[23:])])
        assert (ours - theirs.logits[0]).norm() < tolerance * theirs.logits.norm()
