"""Generate text for a batch of prompts over a paged KV cache, with InfiniOps' legacy operators.

This is a legacy program: it knows only `infini.ops`. It borrows a Llama model's weights and layers from
transformers and does the attention itself.
"""

import argparse
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import infini.ops
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "What is the capital of France?",
    "Name three primary colours.",
    "In one sentence, explain why the sky looks blue on a clear day.",
]


@dataclass
class Step:
    """What one forward pass needs to know about the cache."""

    positions: torch.Tensor
    slots: torch.Tensor
    seq_lens: torch.Tensor
    cum_seq_lens_q: torch.Tensor


class PagedModel:
    """A Llama model whose sequences each own enough pages, scattered over one pool, for `max_len` tokens."""

    def __init__(
        self, model: LlamaForCausalLM, batch: int, max_len: int, page_size: int, index_dtype: torch.dtype
    ) -> None:
        config = model.config
        self.model, self.page_size, self.index_dtype = model, page_size, index_dtype
        width = -(-max_len // page_size)
        self.pages = torch.randperm(batch * width).view(batch, width)
        self.block_tables = self.pages.to(model.device, index_dtype)
        shape = (config.num_hidden_layers, 2, batch * width, config.num_key_value_heads, page_size, config.head_dim)
        self.cache = torch.zeros(shape, dtype=model.dtype, device=model.device)
        self.lengths = [0] * batch

    def forward(self, new_tokens: list[list[int]]) -> torch.Tensor:
        """Add these tokens to their sequences, and return each sequence's next-token logits."""
        llama, step = self.model.model, self._advance([len(tokens) for tokens in new_tokens])
        hidden = llama.embed_tokens(torch.tensor([*itertools.chain(*new_tokens)], device=self.model.device))
        cos, sin = llama.rotary_emb(hidden, step.positions[None])
        for layer, (k_cache, v_cache) in zip(llama.layers, self.cache, strict=True):
            attention, x = layer.self_attn, layer.input_layernorm(hidden)
            projections = attention.q_proj, attention.k_proj, attention.v_proj
            q, k, v = (project(x).unflatten(1, (-1, attention.head_dim)) for project in projections)
            q, k = apply_rotary_pos_emb(q, k, cos[0], sin[0])
            out = self._attend(q, k, v, k_cache, v_cache, step, attention.scaling)
            hidden = hidden + attention.o_proj(out.flatten(1))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return self.model.lm_head(llama.norm(hidden[step.cum_seq_lens_q[1:].long() - 1]))

    def _attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        k_cache: torch.Tensor,
        v_cache: torch.Tensor,
        step: Step,
        scale: float,
    ) -> torch.Tensor:
        out = torch.empty_like(q)
        infini.ops.paged_caching_infinilm(k, v, step.slots, k_cache, v_cache)
        if len(q) == len(step.seq_lens):
            infini.ops.paged_attention_infinilm(q, k_cache, v_cache, self.block_tables, step.seq_lens, None, scale, out)
        else:
            infini.ops.paged_attention_prefill_infinilm(
                q, k_cache, v_cache, self.block_tables, step.seq_lens, step.cum_seq_lens_q, None, scale, out
            )
        return out

    def _advance(self, counts: list[int]) -> Step:
        rows = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        positions = torch.cat([start + torch.arange(count) for start, count in zip(self.lengths, counts, strict=True)])
        slots = self.pages[rows, positions // self.page_size] * self.page_size + positions % self.page_size
        self.lengths = [length + count for length, count in zip(self.lengths, counts, strict=True)]
        device = self.model.device
        return Step(
            positions.to(device),
            slots.to(device),
            torch.tensor(self.lengths).to(device, self.index_dtype),
            torch.tensor([0, *itertools.accumulate(counts)]).to(device, self.index_dtype),
        )


@torch.inference_mode()
def generate(
    model: LlamaForCausalLM, prompts: list[list[int]], steps: int, page_size: int, index_dtype: torch.dtype
) -> Iterator[torch.Tensor]:
    """Decode greedily, yielding each step's logits: (batch, vocabulary)."""
    paged = PagedModel(model, len(prompts), max(map(len, prompts)) + steps, page_size, index_dtype)
    new_tokens = prompts
    for _ in range(steps):
        logits = paged.forward(new_tokens)
        yield logits
        new_tokens = logits.argmax(-1, keepdim=True).tolist()


def random_model() -> LlamaForCausalLM:
    """A small model over bytes, with the real one's heads."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256, hidden_size=576, intermediate_size=512, num_hidden_layers=2, num_attention_heads=9,
        num_key_value_heads=3, initializer_range=0.05,
    )  # fmt: skip
    return LlamaForCausalLM(config).eval()


def load(name: str, random_weights: bool) -> tuple[LlamaForCausalLM, AutoTokenizer | None]:
    why = "as requested"
    if not random_weights:
        try:
            return AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
        except (OSError, RuntimeError) as error:
            why = f"because {name} cannot be loaded ({str(error).splitlines()[0]})"
    print(f"Using seeded random weights, {why}. The output is token ids, not text.", file=sys.stderr)
    return random_model(), None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default=MODEL, help="a Llama-shaped chat model, by name or folder")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--page-size", type=int, default=16)
    parser.add_argument("--index-dtype", choices=["int32", "int64"], default="int32")
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--max-new-tokens", type=int, default=24)
    options = parser.parse_args()
    if min(options.page_size, options.max_new_tokens) < 1 or not all(options.prompts):
        parser.error("--page-size and --max-new-tokens need to be at least 1, and prompts not empty")

    model, tokenizer = load(options.model, options.random_weights)
    model.to(options.device, getattr(torch, options.dtype))
    if tokenizer is None:
        prompts = [list(prompt.encode()) for prompt in options.prompts]
    else:
        chats = [[{"role": "user", "content": prompt}] for prompt in options.prompts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    steps = generate(model, prompts, options.max_new_tokens, options.page_size, getattr(torch, options.index_dtype))
    answers = torch.stack([logits.argmax(-1) for logits in steps], dim=1).tolist()
    for prompt, answer in zip(options.prompts, answers, strict=True):
        if tokenizer is not None:
            answer = tokenizer.decode(answer).partition(tokenizer.eos_token)[0]
        print(f"> {prompt}\n{answer}\n")


if __name__ == "__main__":
    main()
