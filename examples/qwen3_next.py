"""Serve a small random Qwen3-Next from a HybridCache, and compare every logit with transformers' own.

    python examples/qwen3_next.py [--device cuda]

transformers supplies the weights and the layers that keep nothing between tokens. Attention, the convolution,
the gates and the delta rule run on infinishim, with the requests of each pass packed into one row.
"""

import argparse
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen3NextConfig, Qwen3NextForCausalLM
from transformers.models.qwen3_next.modeling_qwen3_next import apply_rotary_pos_emb

from infinishim.cache import HybridCache, Step
from infinishim.compat import infinicore
from infinishim.compat.infinicore.nn import functional as F

TOLERANCE = 1e-3

LENGTHS = {"a": 93, "b": 9, "c": 25, "d": 14}
SCHEDULE = [
    {"a": 70, "b": 7, "c": 2},  # prompts of unequal length, two of them only begun
    {"a": 17, "c": 17},
    {"a": 1, "b": 1, "c": 1},
    {"a": 1, "b": 1, "c": 1},  # b finishes
    {"a": 1, "d": 11, "c": 1},  # d takes its slot and its block, and prefills beside two decodes
    {"a": 1, "d": 1, "c": 1},
    {"c": 1, "a": 1, "d": 1},
    {"d": 1, "c": 1, "a": 1},
]
"""The new tokens of each request, pass by pass."""


def small_model() -> Any:
    config = Qwen3NextConfig(
        vocab_size=101, hidden_size=64, num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=2,
        head_dim=32, linear_num_key_heads=2, linear_num_value_heads=6, linear_key_head_dim=16,
        linear_value_head_dim=24, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16,
        shared_expert_intermediate_size=16, initializer_range=0.2, experts_implementation="eager",
    )  # fmt: skip
    model = Qwen3NextForCausalLM(config).eval().requires_grad_(False)
    for layer in model.model.layers:
        if hasattr(layer, "linear_attn"):
            layer.linear_attn.A_log.fill_(-3)  # a slow decay, or a wrong state would be forgotten unnoticed
    return model


def is_decode(step: Step) -> bool:
    return len(step.positions) == len(step.seq_lens)


def full_attention(layer: Any, x: Tensor, rotary: tuple[Tensor, Tensor], cache: HybridCache, step: Step) -> Tensor:
    """x is (tokens, hidden)."""
    q, gate = layer.q_proj(x).unflatten(1, (-1, 2, layer.head_dim)).unbind(2)
    k, v = (project(x).unflatten(1, (-1, layer.head_dim)) for project in (layer.k_proj, layer.v_proj))
    q, k = apply_rotary_pos_emb(layer.q_norm(q), layer.k_norm(k), *rotary)
    keys, values = cache.kv(layer.layer_idx)
    infinicore.paged_caching(keys, values, k, v, step.slot_mapping)
    paged = q, keys, values, step.block_tables, step.seq_lens
    if is_decode(step):
        out = infinicore.paged_attention(*paged, scale=layer.scaling)
    else:
        out = infinicore.paged_attention_prefill(*paged, step.cu_seqlens, scale=layer.scaling)
    return layer.o_proj((out * gate.sigmoid()).flatten(1))


def linear_attention(layer: Any, x: Tensor, cache: HybridCache, step: Step) -> Tensor:
    """x is (tokens, hidden). A decode pass has a row per request; any other has one row, cut by offsets."""
    x = x[:, None] if is_decode(step) else x[None]
    requests = {"initial_state_indices": step.state_indices, "final_state_indices": step.state_indices}
    if not is_decode(step):
        requests["cu_seqlens"] = step.cu_seqlens
    conv_state, ssm_state = cache.state(layer.layer_idx)

    q, k, v, z, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    qkv = torch.cat([part.flatten(2) for part in (q, k, v)], dim=-1)
    qkv = torch.nn.functional.silu(F.causal_conv1d(qkv, conv_state, layer.conv1d.weight, **requests))
    parts = qkv.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
    q, k, v = (part.view_as(like) for part, like in zip(parts, (q, k, v), strict=True))
    g, beta = F.fused_gated_delta_net_gating(layer.A_log, a, b, layer.dt_bias)
    delta_rule = F.recurrent_gated_delta_rule if is_decode(step) else F.chunk_gated_delta_rule
    out = delta_rule(q, k, v, g, beta, ssm_state, use_qk_l2norm=True, **requests)
    return layer.out_proj(layer.norm(out, z).flatten(2)).flatten(0, 1)


def forward(model: Any, tokens: Tensor, cache: HybridCache, step: Step) -> Tensor:
    """The logits of one pass's packed tokens."""
    x = model.model.embed_tokens(tokens)
    cos, sin = model.model.rotary_emb(x, step.positions[None])
    for layer in model.model.layers:
        if hasattr(layer, "linear_attn"):
            x = x + linear_attention(layer.linear_attn, layer.input_layernorm(x), cache, step)
        else:
            x = x + full_attention(layer.self_attn, layer.input_layernorm(x), (cos[0], sin[0]), cache, step)
        x = x + layer.mlp(layer.post_attention_layernorm(x)[None])[0]
    return model.lm_head(model.model.norm(x))


@torch.inference_mode()
def largest_error(device: str) -> float:
    """Run the schedule, and return the largest difference from an uncached pass over each whole request."""
    torch.manual_seed(0)
    model = small_model()
    texts = {request: torch.randint(model.config.vocab_size, (length,)) for request, length in LENGTHS.items()}
    # On the CPU, because cuDNN would round transformers' float32 convolution to TF32.
    expected = {request: model(text[None], use_cache=False).logits[0] for request, text in texts.items()}
    model.to(device)
    cache = HybridCache(
        model.config.to_dict(), memory_bytes=200_000, state_slots=3, block_size=16, dtype=torch.float32, device=device
    )
    done = dict.fromkeys(LENGTHS, 0)
    errors = []
    for counts in SCHEDULE:
        for request in counts:
            if not done[request]:
                cache.add(request)
        step = cache.extend(counts)
        spans = {request: slice(done[request], done[request] + count) for request, count in counts.items()}
        tokens = torch.cat([texts[request][span] for request, span in spans.items()])
        logits = forward(model, tokens.to(device), cache, step).cpu()
        errors.append((logits - torch.cat([expected[request][span] for request, span in spans.items()])).abs().max())
        print(f"{counts!s:<30} slots {step.state_indices.tolist()!s:<10} error {errors[-1]:.1e}")
        for request, span in spans.items():
            done[request] = span.stop
            if span.stop == LENGTHS[request]:
                cache.release(request)
    return float(torch.stack(errors).max())


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve a small random Qwen3-Next from a HybridCache.")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    error = largest_error(device)
    print(f"On {device}, logits differ from transformers' by at most {error:.1e}; {TOLERANCE:.0e} is allowed.")
    if not error <= TOLERANCE:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
