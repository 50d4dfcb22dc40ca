"""One decode step of a model shaped like Llama 3 8B, with random weights: the shim beside hand-written FA2 calls.

python benchmarks/decode_step.py

Needs an NVIDIA GPU with 40 GiB and flash-attn 2. The sides differ only in the cache write and the attention.
"""

import functools
import statistics
import warnings
from collections.abc import Callable

import torch
from flash_attn import flash_attn_with_kvcache
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

from infinishim.cli.measuring.timers import eager_time, graph_time
from infinishim.cli.measuring.workloads import read_workloads
from infinishim.compat.infini import ops

LAYERS, HIDDEN, INNER, VOCABULARY = 32, 4096, 14336, 128256
HEADS, KV_HEADS, HEAD_DIM, PAGE = 32, 8, 128, 256
ROWS = ("decode-1x1k", "decode-1x32k", "decode-16x4k", "decode-ragged64")
TURNS = 5
"""The host's speed drifts, so the eager sides take turns."""

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def weight(rows: int, columns: int) -> Tensor:
    return randn(rows, columns).mul_(columns**-0.5)


class Model:
    def __init__(self) -> None:
        shapes = ((HEADS + 2 * KV_HEADS) * HEAD_DIM, HIDDEN), (HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)
        self.layers = [[weight(*shape) for shape in shapes] for _ in range(LAYERS)]
        self.head = weight(VOCABULARY, HIDDEN)

    def step(self, hidden: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        for layer, (qkv, output, gate_up, down) in enumerate(self.layers):
            heads = linear(rms_norm(hidden, [HIDDEN]), qkv).unflatten(1, (-1, HEAD_DIM))
            turned = heads[:, : HEADS + KV_HEADS]
            torch.addcmul(turned * cos, turned.roll(HEAD_DIM // 2, -1), sin, out=turned)
            hidden = hidden + linear(attend(layer, *heads.split([HEADS, KV_HEADS, KV_HEADS], 1)).flatten(1), output)
            gate, up = linear(rms_norm(hidden, [HIDDEN]), gate_up).chunk(2, 1)
            hidden = hidden + linear(silu(gate) * up, down)
        return linear(rms_norm(hidden, [HIDDEN]), self.head)


def both_sides(kv_lens: tuple[int, ...]) -> tuple[Attend, Attend]:
    lens = torch.tensor(kv_lens, dtype=torch.int32, device="cuda")
    counts = -(-lens // PAGE)
    used = torch.arange(int(counts.max()), device="cuda") < counts[:, None]
    pages = torch.randperm(int(counts.sum()), device="cuda").int()
    table = torch.zeros_like(used, dtype=torch.int32).masked_scatter_(used, pages)
    past = lens - 1
    slots = (table.gather(1, (past // PAGE).long()[:, None])[:, 0] * PAGE + past % PAGE).long()
    caches = [[randn(len(pages), KV_HEADS, PAGE, HEAD_DIM) for _ in "kv"] for _ in range(LAYERS)]
    views = [[cache.transpose(1, 2) for cache in pair] for pair in caches]
    out = randn(len(lens), HEADS, HEAD_DIM)

    def shim(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ops.paged_caching_infinilm(k, v, slots, *caches[layer])
        ops.paged_attention_infinilm(q, *caches[layer], table, lens, None, HEAD_DIM**-0.5, out)
        return out

    def fa2(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        new = k[:, None], v[:, None]
        return flash_attn_with_kvcache(q[:, None], *views[layer], *new, cache_seqlens=past, block_table=table)

    return shim, fa2


@torch.inference_mode()
def main() -> None:
    warnings.simplefilter("ignore", DeprecationWarning)
    model = Model()
    for row in read_workloads():
        if row.name in ROWS:
            angles = randn(len(row.kv_lens), 1, HEAD_DIM // 2)
            cos, sin = angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], -1)
            inputs = randn(len(row.kv_lens), HIDDEN), cos, sin
            steps = [functools.partial(model.step, *inputs, attend) for attend in both_sides(row.kv_lens)]
            ours, theirs = (step().float() for step in steps)
            difference = float((ours - theirs).norm() / theirs.norm())
            if not difference < 0.1:
                raise RuntimeError(f"{row.name}: the logits differ by {difference}")
            turns = [[eager_time([step], "cuda") / 1e3 for step in steps] for _ in range(TURNS)]
            eager = [statistics.median(times) for times in zip(*turns, strict=True)]
            graph = [graph_time([step]) / 1e3 for step in steps]
            print(
                f"{row.name:16} eager: shim {eager[0]:.2f} ms, FA2 {eager[1]:.2f} ms; "
                f"graph: shim {graph[0]:.2f} ms, FA2 {graph[1]:.2f} ms; logits differ by {difference:.1e}"
            )


if __name__ == "__main__":
    main()
