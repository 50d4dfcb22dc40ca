"""What fp8 and int8 caches do to a real model's perplexity, with the caches of examples/eight_bit_cache.py.

python benchmarks/perplexity.py
"""

import argparse
import platform
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "eight_bit_cache.py"))


def through_cache(model: Any, cache: Any, window: Tensor) -> Tensor:
    """Every key and value, a token's own too, is read back from the cache."""
    cache.length = 0
    return EXAMPLE["forward"](model, cache, window.tolist())


def score(logits_of: Callable[[Tensor], Tensor], windows: Tensor) -> tuple[Tensor, Tensor]:
    """Each window's mean loss, and the likeliest token at each position."""
    losses, likeliest = [], []
    for window in windows:
        logits = logits_of(window[:-1]).float()
        losses.append(torch.nn.functional.cross_entropy(logits, window[1:]))
        likeliest.append(logits.argmax(-1))
    return torch.stack(losses), torch.cat(likeliest)


def report(name: str, scored: tuple[Tensor, Tensor], baseline: tuple[Tensor, Tensor]) -> None:
    change, agreement = scored[0] - baseline[0], (scored[1] == baseline[1]).float().mean()
    print(
        f"{name}: perplexity {scored[0].mean().exp():.3f}, {change.mean().expm1():+.2%} "
        f"(standard error {change.std() / len(change) ** 0.5:.2%}), same top token {agreement:.1%}",
        flush=True,
    )


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="UTF-8; by default, the language reference that ships with Python")
    parser.add_argument("--model", default=EXAMPLE["MODEL"], help="a Llama, by name or folder")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--context", type=int, default=1024, help="tokens in a window")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if options.windows < 2 or options.context < 1:
        parser.error(f"--windows is {options.windows} and --context is {options.context}; needs at least 2 and 1")
    try:
        text = options.text.read_text(encoding="utf-8-sig") if options.text else "\n".join(topics.values())
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype="bfloat16").to(options.device)
    except (OSError, UnicodeError) as error:
        parser.error(str(error))
    if model.config.model_type != "llama":
        parser.error(f"--model is a {model.config.model_type}; needs a Llama, whose attention has no window or cap")
    tokens = torch.tensor(tokenizer.encode(text, verbose=False), device=options.device)
    if len(tokens) < (needed := options.windows * (options.context + 1)):
        parser.error(f"the text has {len(tokens)} tokens; needs {needed} for these windows")
    windows = tokens.unfold(0, options.context + 1, len(tokens) // options.windows)[: options.windows]

    source = options.text or f"Python {platform.python_version()}'s language reference"
    print(f"{options.model} on {options.device}: {len(windows)} windows of {options.context} tokens, across {source}")
    baseline = score(lambda window: model(window[None]).logits[0], windows)
    report("transformers' own attention", baseline, baseline)
    model.set_attn_implementation("own_cache")
    calibration = tokenizer.encode(EXAMPLE["CALIBRATION"])
    plain, *per_head = EXAMPLE["caches"](model, calibration, options.context)
    _, *per_tensor = EXAMPLE["caches"](model, calibration, options.context, per_tensor=True)
    for scales, caches in (("", [plain]), (", a scale per head", per_head), (", a scale per tensor", per_tensor)):
        for cache in caches:
            report(f"{cache.data.dtype}{scales}", score(partial(through_cache, model, cache), windows), baseline)


if __name__ == "__main__":
    main()
