"""The linear-attention operators at Qwen3-Next-80B's geometry, beside fla-core. Needs an NVIDIA GPU and fla-core.

python benchmarks/linear_attention.py
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from infinishim.cli.measuring.timers import eager_time, graph_time
from infinishim.compat.infinicore.nn import functional as F
from infinishim.routing import explain, policy

DEVICE = "cuda"
KEY_HEADS, HEADS, K, V = 16, 32, 128, 128
CHANNELS = 2 * KEY_HEADS * K + HEADS * V
SLOTS = 512
"""A walk over a pool this large reads memory, not L2."""
BATCHES = (1, 16, 128)
PROMPTS = ((1, 8192), (8, 1024), (64, 128), (1, 512))
"""Requests and tokens in each. fla tunes itself on the first."""


def noise(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(*shape, dtype=dtype, device=DEVICE)


def delta_inputs(rows: int, tokens: int) -> dict[str, Any]:
    """Contiguous, so that fla copies none of them."""
    gates = noise(2, rows, tokens, HEADS, dtype=torch.float32)
    q, k, v = noise(rows, tokens, KEY_HEADS, K), noise(rows, tokens, KEY_HEADS, K), noise(rows, tokens, HEADS, V)
    return {"q": q, "k": k, "v": v, "g": -0.1 * gates[0].abs(), "beta": gates[1].sigmoid()}


def slot_sets(requests: int) -> tuple[Tensor, ...]:
    return torch.randperm(SLOTS, device=DEVICE).split(requests)[:128]


def in_slots(slots: Tensor) -> dict[str, Tensor]:
    return {"initial_state_indices": slots, "final_state_indices": slots}


def offsets(requests: int, tokens: int) -> Tensor:
    return torch.arange(requests + 1, dtype=torch.int32, device=DEVICE) * tokens


def fla(name: str, inputs: dict[str, Any]) -> Callable[..., tuple[Tensor, Tensor]]:
    from fla.ops import gated_delta_rule

    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True, "state_v_first": True}
    return partial(getattr(gated_delta_rule, name), **inputs, **options)


def require_agreement(actual: Tensor, expected: Tensor) -> None:
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    if not error < 0.02:
        raise SystemExit(f"infinishim and fla differ by {error:.3g}")


def recurrent_step(batch: int, state_dtype: torch.dtype) -> str:
    pool, inputs, sets = noise(SLOTS, HEADS, V, K, dtype=state_dtype), delta_inputs(batch, 1), slot_sets(batch)
    ours = partial(F.recurrent_gated_delta_rule, **inputs, initial_state=pool, use_qk_l2norm=True)
    theirs = fla("fused_recurrent_gated_delta_rule", inputs)

    def theirs_on_pool(slots: Tensor) -> None:
        pool[slots] = theirs(initial_state=pool[slots])[1].to(state_dtype)

    expected = theirs(initial_state=pool[sets[0]])[0]
    require_agreement(ours(**in_slots(sets[0])), expected)
    time = graph_time([partial(ours, **in_slots(slots)) for slots in sets])
    pooled = graph_time([partial(theirs_on_pool, slots) for slots in sets])
    alone = graph_time([partial(theirs, initial_state=rows) for rows in pool.split(batch)[: len(sets)]])
    speed = 2 * batch * pool[0].nbytes / time / 1e6
    return f"{time:.1f} us, {speed:.2f} TB/s | fla on a pool {pooled:.1f} ({pooled / time:.1f}x) | alone {alone:.1f}"


def prefill(requests: int, tokens: int) -> str:
    pool, slots = noise(SLOTS, HEADS, V, K, dtype=torch.float32), slot_sets(requests)[0]
    inputs = delta_inputs(1, requests * tokens) | {"cu_seqlens": offsets(requests, tokens)}
    arguments = inputs | in_slots(slots) | {"initial_state": pool, "use_qk_l2norm": True}
    ours = partial(F.chunk_gated_delta_rule, **arguments)
    theirs = partial(fla("chunk_gated_delta_rule", inputs), initial_state=pool[slots])
    require_agreement(ours(), theirs()[0])
    times = {
        f"default ({explain(F.chunk_gated_delta_rule, **arguments).provider})": eager_time([ours], DEVICE),
        "fla directly": eager_time([theirs], DEVICE),
        "default in a graph": graph_time([ours]),
        "fla in a graph": graph_time([theirs]),
    }
    for provider in ("fla", "sdpa"):
        with policy(providers=[provider]):
            times[f"provider {provider}"] = eager_time([ours], DEVICE)
    return " | ".join(f"{name} {time:.0f}" for name, time in times.items())


def convolution_and_gates(rows: int, tokens: int) -> str:
    packing = {"cu_seqlens": offsets(rows, tokens)} if tokens > 1 else {}
    shape = (1, rows * tokens) if packing else (rows, 1)
    tensors = noise(*shape, CHANNELS), noise(SLOTS, CHANNELS, 3), noise(CHANNELS, 1, 4)
    conv = graph_time([partial(F.causal_conv1d, *tensors, **packing, **in_slots(slots)) for slots in slot_sets(rows)])
    gates = partial(F.fused_gated_delta_net_gating, noise(HEADS), *noise(2, *shape, HEADS), noise(HEADS))
    return f"convolution {conv:.1f} | gates {graph_time([gates]):.1f}"


@torch.no_grad()
def main() -> None:
    print(f"{torch.cuda.get_device_name()}. Times are in microseconds.")
    for state_dtype in (torch.bfloat16, torch.float32):
        for batch in BATCHES:
            print(f"step, batch {batch}, {state_dtype} state: {recurrent_step(batch, state_dtype)}")
    for requests, tokens in PROMPTS:
        print(f"prefill, {requests} x {tokens}: {prefill(requests, tokens)}")
    for rows, tokens in ((1, 1), (128, 1), (8, 1024)):
        print(f"{rows} x {tokens}: {convolution_and_gates(rows, tokens)}")


if __name__ == "__main__":
    main()
