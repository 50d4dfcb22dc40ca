"""The gates as one elementwise Triton kernel."""

import triton
import triton.language as tl

from infinishim.core.platform import Platform
from infinishim.kernels.launch import Launch
from infinishim.kernels.linear.common import GATES_UNSPECIALIZED, strided
from infinishim.kernels.linear.problem import GatingProblem
from infinishim.kernels.profiles import profile_of

_BLOCK = 256
_UNSPECIALIZED = ("a_row", "a_token", "b_row", "b_token", "tokens", "total", *GATES_UNSPECIALIZED)


def prepare(op: GatingProblem, platform: Platform) -> Launch:
    tensors = strided("a_log", op.a_log, "head") | strided("dt_bias", op.dt_bias, "head")
    for name, spec in (("a", op.a), ("b", op.b), ("g", op.g), ("beta", op.beta)):
        tensors |= strided(name, spec, "row token head")
    return Launch(
        _gate, (-(-op.a.numel // _BLOCK),), op.a.device, options={"num_warps": profile_of(platform).warps(_BLOCK)},
        **tensors, sharpness=op.sharpness, threshold=op.threshold, tokens=op.a.shape[1], total=op.a.numel,
        HEADS=op.a.shape[2], BLOCK=_BLOCK,
    )  # fmt: skip


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """`log(1 + exp(x))`, accurate also where the sum would round most of a small term away."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small / 5))))
    return tl.maximum(x, 0.0) + tl.where(small < 0.05, series, tl.log(1 + small))


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _gate(
    a_log: tl.tensor, a_log_head: tl.tensor, dt_bias: tl.tensor, dt_bias_head: tl.tensor,
    a: tl.tensor, a_row: tl.tensor, a_token: tl.tensor, a_head: tl.tensor,
    b: tl.tensor, b_row: tl.tensor, b_token: tl.tensor, b_head: tl.tensor,
    g: tl.tensor, g_row: tl.tensor, g_token: tl.tensor, g_head: tl.tensor,
    beta: tl.tensor, beta_row: tl.tensor, beta_token: tl.tensor, beta_head: tl.tensor,
    sharpness: tl.tensor, threshold: tl.tensor, tokens: tl.tensor, total: tl.tensor,
    HEADS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    element = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = element < total
    row, token, head = element // HEADS // tokens, element // HEADS % tokens, element % HEADS
    x = tl.load(a + row * a_row + token * a_token + head * a_head, mask=inside, other=0).to(tl.float32)
    x += tl.load(dt_bias + head * dt_bias_head).to(tl.float32)
    rate = tl.exp(tl.load(a_log + head * a_log_head).to(tl.float32))
    logit = tl.load(b + row * b_row + token * b_token + head * b_head, mask=inside, other=0).to(tl.float32)
    step = tl.where(sharpness * x > threshold, x, _softplus(sharpness * x) / sharpness)
    tl.store(g + row * g_row + token * g_token + head * g_head, -rate * step, mask=inside)
    tl.store(beta + row * beta_row + token * beta_token + head * beta_head, tl.sigmoid(logit), mask=inside)
