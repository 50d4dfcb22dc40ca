"""Try the Hopper kernel against the portable ones, on a Triton release that it has not been tested with.

Its language, Gluon, changes between releases.
"""

import itertools

import torch
import triton

from infinishim.core.platform import Platform
from infinishim.dispatch.arguments import describe
from infinishim.dispatch.comparing.verdict import TOLERANCES, relative_error
from infinishim.kernels.attention import decode
from infinishim.kernels.attention.hopper import is_thin
from infinishim.kernels.attention.hopper.tilings import Tiling, thin_tiling, width_of
from infinishim.kernels.attention.prefill import portable
from infinishim.kernels.attention.problem import AttentionProblem
from infinishim.kernels.launch import TRITON_VERSION

TESTED = ((3, 6),)
"""Releases on which all the kernel's tests have passed on a GPU."""

_BATCHES = (
    ((1100, 1, 37), (1100, 9000, 4001)),
    ((900, 700, 5), (900, 700, 333)),
    ((30, 2), (4001, 300)),
    ((3, 1, 20, 2) * 10, (9000, 300, 4001, 77) * 10),
)
"""Queries and keys: planned and partly split, brief and whole, in one wave, and along decode's line."""
_DECODES = (((1,) * 4, (3000, 300, 1001, 77)),)
_KV_HEADS, _GROUP = 2, 8

_faults: dict[tuple[object, ...], str] = {}


def fault(op: AttentionProblem, platform: Platform) -> str:
    """Why the Hopper kernel must not take calls like `op`; empty if it may. Each kind of call is tried once."""
    if TRITON_VERSION in TESTED:
        return ""
    if min(TESTED) > TRITON_VERSION:
        return f"Triton is {triton.__version__}; the Hopper kernel needs 3.6 or later"
    if not (op.q.device.startswith("cuda") and torch.cuda.is_available()):  # a question about another machine
        return ""
    thin = thin_tiling(op, platform) if is_thin(op) else None
    kind = (op.q.device, op.q.dtype, op.k.dtype, width_of(op), thin or (op.page_size or 0) % 128 == 0)
    if kind not in _faults:
        if torch.cuda.is_current_stream_capturing():
            return f"the Hopper kernel must be tried on Triton {triton.__version__} first; warm up before capturing"
        try:
            error = max(_difference(op, platform, thin, *batch) for batch in (_DECODES if thin else _BATCHES))
            problem = "" if error <= TOLERANCES[op.q.dtype] else f"is off by {error:.2g}"
        except Exception as failure:
            problem = f"raises {type(failure).__name__}"
        _faults[kind] = problem and f"on Triton {triton.__version__} the Hopper kernel {problem}; Triton 3.6 works"
    return _faults[kind]


def _difference(
    like: AttentionProblem, platform: Platform, thin: Tiling | None, queries: tuple[int, ...], keys: tuple[int, ...]
) -> float:
    """With a `thin` tiling, the call is a decode that gets the same one, and whose groups fill it."""
    from infinishim.kernels.attention.hopper import launches

    kv_heads = like.kv_heads if thin else _KV_HEADS
    rows = (len(keys), 1, kv_heads * thin.height) if thin else (sum(queries), kv_heads * _GROUP)
    device, dtype, page_size = like.q.device, getattr(torch, like.q.dtype), like.page_size or 256
    generator, width = torch.Generator(device).manual_seed(0), -(-max(keys) // page_size)

    def randn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    def cache(size: int) -> torch.Tensor:
        return randn(width, page_size, kv_heads, size).to(getattr(torch, like.k.dtype))

    tensors = {
        "q": randn(*rows, like.head_dim),
        "k": cache(like.head_dim),
        "v": cache(like.value_dim),
        "out": randn(*rows, like.value_dim),
        "table": torch.randint(width, (len(keys), width), generator=generator, device=device),
        "kv_lens": torch.tensor(keys, device=device),
    }
    if not thin:
        tensors["cu_q"] = torch.tensor([0, *itertools.accumulate(queries)], device=device)
    if like.k_scale:
        tensors |= {name: torch.linspace(0.5, 1.25, kv_heads, device=device) for name in ("k_scale", "v_scale")}
    specs = {name: describe(name, at, tensor) for at, (name, tensor) in enumerate(tensors.items())}
    op = AttentionProblem(**specs, scale=like.head_dim**-0.5, window_right=0)  # type: ignore[arg-type]
    results = []
    for run in (
        launches.prepare(op, platform),
        decode.prepare(op, platform, 1) if thin else portable.prepare(op, platform),
    ):
        run(tuple(tensors.values()))
        results.append(tensors["out"].clone())
        tensors["out"].fill_(torch.nan)
    return relative_error(results[0], results[1])
