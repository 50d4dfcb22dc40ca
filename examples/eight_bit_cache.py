"""Generate text over a 16-bit, an fp8 and an int8 KV cache, and show what each takes.

The model's layers are transformers'; its attention is one call of `flash_attn_with_kvcache`, which also codes the
new keys and values and appends them. The scales come from a short calibration pass.
"""

import argparse
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

from infinishim.canonical import flash_attn_with_kvcache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGEST_CODE = {torch.float8_e4m3fn: 448, torch.int8: 127}
HEADROOM = 1.25
"""Other text reaches somewhat beyond the calibration's largest value. What goes beyond this too saturates."""
CALIBRATION = """The ferry left at 6:40, twenty minutes late, with 312 passengers and a lorry full of oranges.
"Will we make the connection?" asked the woman by the rail. Nobody knew. By noon the wind had turned, and the
captain, who disliked announcements, made three.

def mean(values):
    return sum(values) / len(values)

Question: Why does ice float? Answer: Water expands by about 9% as it freezes, so ice is less dense than the
liquid around it. Section 4(b) of the agreement shall not apply where either party has given written notice."""


class Cache:
    """One sequence's keys and values. `scales` is (layers, 2, kv_heads), for a dtype of 8 bits."""

    def __init__(self, model: LlamaForCausalLM, tokens: int, dtype: torch.dtype, scales: Tensor | None = None) -> None:
        config = model.config
        shape = config.num_hidden_layers, 2, 1, tokens, config.num_key_value_heads, config.head_dim
        self.data = torch.empty(shape, dtype=dtype, device=model.device)
        self.scales, self.length = scales, 0

    @property
    def bytes(self) -> int:
        return self.data.nbytes + (0 if self.scales is None else self.scales.nbytes)


def attend(layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, kv: Cache, **rest: Any) -> tuple[Tensor, None]:
    k_cache, v_cache = kv.data[layer.layer_idx]
    k_scale, v_scale = (None, None) if kv.scales is None else kv.scales[layer.layer_idx]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, cache_seqlens=kv.length, softmax_scale=layer.scaling, causal=True,
        k_scale=k_scale, v_scale=v_scale,
    )  # fmt: skip
    return out, None


AttentionInterface.register("own_cache", attend)


@torch.inference_mode()
def forward(model: LlamaForCausalLM, cache: Cache, tokens: list[int]) -> Tensor:
    """Add these tokens to the sequence. Returns their logits, (tokens, vocabulary)."""
    ids = torch.tensor([tokens], device=model.device)
    positions = torch.arange(cache.length, cache.length + len(tokens), device=model.device)
    logits = model(ids, position_ids=positions[None], use_cache=False, kv=cache).logits[0]
    cache.length += len(tokens)
    return logits


def caches(model: LlamaForCausalLM, calibration: list[int], tokens: int, per_tensor: bool = False) -> list[Cache]:
    """A cache in the model's dtype, and one in each of 8 bits with scales that fit the calibration's values."""
    seen = Cache(model, len(calibration), model.dtype)
    forward(model, seen, calibration)
    largest = seen.data.abs().amax((2, 3, 5)).float()
    if per_tensor:
        largest = largest.amax(-1, keepdim=True)
    coded = [Cache(model, tokens, dtype, largest * HEADROOM / code) for dtype, code in LARGEST_CODE.items()]
    return [Cache(model, tokens, model.dtype), *coded]


def generate(model: LlamaForCausalLM, cache: Cache, prompt: list[int], steps: int, stop: int | None) -> list[int]:
    cache.length, answer = 0, []
    while len(answer) < steps and stop not in answer:
        answer.append(int(forward(model, cache, answer[-1:] or prompt)[-1].argmax()))
    return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="In one sentence, explain why the sky looks blue.")
    parser.add_argument("--model", default=MODEL, help="a Llama chat model, by name or folder")
    parser.add_argument("--context", type=int, default=2048, help="the tokens that each cache has room for")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    parser.add_argument("--per-tensor", action="store_true", help="one scale for all of a layer's KV heads")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype="bfloat16", attn_implementation="own_cache")
    except OSError as error:
        parser.error(str(error))
    if not isinstance(model, LlamaForCausalLM):
        parser.error(f"--model is a {type(model).__name__}; needs a Llama, whose attention has no window or cap")
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    if options.context < (needed := len(prompt) + max(options.max_new_tokens, 0)):
        parser.error(f"--context is {options.context}; needs {needed} for the prompt and its answer")

    model.to(options.device)
    each = caches(model, tokenizer.encode(CALIBRATION), options.context, options.per_tensor)
    for cache in each:
        saved = 1 - cache.bytes / each[0].bytes
        name = str(cache.data.dtype).removeprefix("torch.")
        print(f"{name}: {cache.bytes / 2**20:.1f} MiB for {options.context} tokens, {saved:.0%} saved")
        answer = generate(model, cache, prompt, options.max_new_tokens, tokenizer.eos_token_id)
        print(f"  {tokenizer.decode(answer, skip_special_tokens=True)}")


if __name__ == "__main__":
    main()
