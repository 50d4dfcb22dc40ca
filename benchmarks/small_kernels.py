"""Sampling, `silu_and_mul` and `topksoftmax` in CUDA graphs, beside plain torch. Needs an NVIDIA GPU.

python benchmarks/small_kernels.py

Each answer is checked against plain torch: one that differs is printed, and the exit status is 1. FlashInfer's sampler
is timed last, if it is installed, as it may compile for minutes. It has other random numbers, so its tokens are only
checked to be among the top k.
"""

import importlib.util
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from infinishim.cli.measuring.timers import graph_time
from infinishim.compat.infini import ops
from infinishim.routing import policy

DEVICE = "cuda"
VOCABULARY = 151_936
WALK_BYTES = 2**27
"""A walk over this many bytes of inputs reads memory, not L2."""
FILTERS = ((50, 0.9), (1000, 0.9), (VOCABULARY, 0.9), (VOCABULARY, 1.0))
SAMPLES = [
    (rows, dtype, k, p)
    for rows, dtype in ((1, torch.float32), (64, torch.float32), (64, torch.bfloat16))
    for k, p in FILTERS
]

Operator = Callable[[Tensor], object]
mismatches: list[str] = []


def inputs(*shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1.0) -> list[Tensor]:
    first = (scale * torch.randn(shape, device=DEVICE)).to(dtype)
    return [first.roll(turn, -1) for turn in range(min(-(-WALK_BYTES // first.nbytes), 16))]


def timed(operator: Operator, walk: Sequence[Tensor]) -> float:
    return graph_time([partial(operator, x) for x in walk])


def compared(operator: Operator, walk: Sequence[Tensor], *outputs: Tensor) -> tuple[float, float]:
    """Microseconds on `native` and on plain torch. They should write the same `outputs`."""
    times, answers = [], []
    for provider in ("native", "sdpa"):
        with policy(providers=[provider]):
            for out in outputs:
                out.fill_(-1)
            operator(walk[0])
            answers.append([out.clone() for out in outputs])
            times.append(timed(operator, walk))
    try:
        torch.testing.assert_close(*answers)
    except AssertionError as error:
        mismatches.append(str(error))
        print(f"In the next row, native and torch differ. {error}")
    return times[0], times[1]


def launches(operator: Operator, x: Tensor, provider: str) -> int:
    with policy(providers=[provider]), profile(activities=[ProfilerActivity.CUDA]) as trace:
        operator(x)
        torch.cuda.synchronize()
    return sum(e.device_type == DeviceType.CUDA and "Activity Buffer" not in e.name for e in trace.events())


def flashinfer_time(walk: Sequence[Tensor], k: int, p: float) -> float:
    """The faster of limits as numbers and as tensors, on the entry point that does least for these filters."""
    from flashinfer import sampling

    rows, times = len(walk[0]), []
    tensors = torch.full((rows,), k, dtype=torch.int32, device=DEVICE), torch.full((rows,), p, device=DEVICE)
    for top_k, top_p in ((k, p), tensors):

        def sample(x: Tensor, top_k: int | Tensor = top_k, top_p: float | Tensor = top_p) -> Tensor:
            if k < VOCABULARY:
                return sampling.top_k_top_p_sampling_from_logits(x, top_k, top_p, seed=1, offset=0)
            if p < 1:
                return sampling.top_p_sampling_from_probs(sampling.softmax(x), top_p, seed=1, offset=0)
            return sampling.sampling_from_logits(x, seed=1, offset=0)

        try:
            drawn = walk[0].gather(1, sample(walk[0]).long()[:, None])
        except RuntimeError as error:  # it compiles a module for each path at first use
            print(f"FlashInfer cannot run top-k as {type(top_k).__name__}: {str(error)[:60]!r}", file=sys.stderr)
            continue
        if ((walk[0] > drawn).sum(1) >= k).any():
            raise AssertionError("FlashInfer drew a token outside the top k")
        times.append(timed(sample, walk))
    return min(times, default=math.nan)


def sampling_row(rows: int, dtype: torch.dtype, k: int, p: float) -> float:
    walk, out = inputs(rows, VOCABULARY, dtype=dtype, scale=2.0), torch.empty(rows, dtype=torch.int32, device=DEVICE)
    limits = torch.full_like(out, k), torch.full((rows,), p, device=DEVICE)

    def sample(x: Tensor) -> None:
        ops.top_k_top_p_sampling_from_logits(x, *limits, None, "top_k_first", True, False, 1, 0, out)

    ours, plain = compared(sample, walk, out)
    print(f"{sampling_cells(rows, dtype, k, p)} {ours:.1f} | {plain:.0f} |")
    return ours


def sampling_cells(rows: int, dtype: torch.dtype, k: int, p: float) -> str:
    return f"| {rows} | {str(dtype).removeprefix('torch.')} | {k if k < VOCABULARY else '-'} | {p} |"


def silu_row(tokens: int, width: int, copy_speed: float) -> None:
    walk, out = inputs(tokens, 2 * width), torch.empty(tokens, width, dtype=torch.bfloat16, device=DEVICE)
    ours, plain = compared(lambda x: ops.silu_and_mul(x, out), walk, out)
    speed = 3 * out.nbytes / ours / 1e6
    print(f"| {tokens} x {2 * width} | {ours:.1f} | {plain:.1f} | {speed:.2f} | {speed / copy_speed:.0%} |")


def experts_row(tokens: int, experts: int, topk: int) -> None:
    weights = torch.empty(tokens, topk, device=DEVICE)
    indices, sources = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
    choose = partial(
        ops.topk_softmax, renormalize=True, topk_weights=weights, topk_indices=indices, token_expert_indices=sources
    )
    walk = inputs(tokens, experts)
    ours, plain = compared(choose, walk, weights, indices, sources)
    counts = " | ".join(str(launches(choose, walk[0], provider)) for provider in ("native", "sdpa"))
    print(f"| {tokens} | {topk} of {experts} | {ours:.1f} | {plain:.1f} | {counts} |")


def heading(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n|{'--:|' * len(columns)}", flush=True)


def main() -> None:
    torch.manual_seed(0)
    source, target = torch.zeros(2, 2**28, device=DEVICE)
    # A kernel that reads and writes every byte once. `copy_` would go to the driver's slower copy.
    copy_speed = 2 * source.nbytes / timed(partial(torch.neg, out=target), [source]) / 1e6
    print(f"{torch.cuda.get_device_name()}, which copies at {copy_speed:.2f} TB/s. Microseconds per call.")

    columns = f"Rows of {VOCABULARY:,}", "Logits", "Top-k", "Top-p", "native"
    heading(*columns, "torch")
    ours = [sampling_row(*sample) for sample in SAMPLES]
    heading("silu_and_mul", "native", "torch", "TB/s", "Of a copy's speed")
    for tokens, width in ((16, 14_336), (8192, 14_336), (65_536, 768)):
        silu_row(tokens, width, copy_speed)
    heading("topksoftmax, tokens", "Experts", "native", "torch", "Launches, native", "Launches, torch")
    for tokens, experts, topk in ((16, 128, 8), (16, 512, 10), (8192, 128, 8)):
        experts_row(tokens, experts, topk)
    if importlib.util.find_spec("flashinfer"):
        heading(*columns, "FlashInfer")
        for (rows, dtype, k, p), time in zip(SAMPLES, ours, strict=True):
            peer = flashinfer_time(inputs(rows, VOCABULARY, dtype=dtype, scale=2.0), k, p)
            print(f"{sampling_cells(rows, dtype, k, p)} {time:.1f} | {peer:.1f} |", flush=True)
    sys.exit(bool(mismatches))


if __name__ == "__main__":
    main()
