"""Linear attention a token at a time, on the host in float64, to verify the real implementations against."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from infinishim.core.specs import TensorSpec
from infinishim.core.views import Arguments, Runner, viewer
from infinishim.kernels.linear.problem import NORM_EPSILON, ConvProblem, DeltaProblem, GatingProblem, StatefulProblem

_Step = Callable[[Tensor, int, int], tuple[Tensor, Tensor]]
"""From a state, a row and a token: that token's output and the next state."""


def _exact(args: Arguments, *specs: TensorSpec) -> Sequence[Tensor]:
    return [tensor.cpu().double() for tensor in viewer(*specs)(args)]


def _walk(op: StatefulProblem, args: Arguments, step: _Step) -> None:
    requests = op.requests
    pool, out = viewer(requests.state, op.out)(args)
    offsets, reads, writes = (
        spec and args[spec.position].tolist() for spec in (requests.offsets, requests.reads, requests.writes)
    )
    result = torch.zeros(out.shape, dtype=torch.float64, device="cpu")
    finals = {}
    for request in range(requests.count):
        read = reads[request] if reads else request
        write = writes[request] if writes else read
        if not (0 <= read < len(pool) and 0 <= write < len(pool)):
            continue
        row, start, end = (0, *offsets[request : request + 2]) if offsets else (request, 0, requests.tokens)
        state = pool[read].cpu().double()
        for token in range(max(start, 0), min(end, requests.tokens)):
            result[row, token], state = step(state, row, token)
        if writes:
            finals[write] = state
    out.copy_(result.to(out.dtype))
    for slot, state in finals.items():
        pool[slot].copy_(state.to(pool.dtype))


def prepare_conv(op: ConvProblem) -> Runner:
    def run(args: Arguments) -> None:
        x, weight = _exact(args, op.x, op.weight)
        bias = 0.0 if op.bias is None else _exact(args, op.bias)[0]

        def step(state: Tensor, row: int, token: int) -> tuple[Tensor, Tensor]:
            window = torch.cat([state, x[row, token, :, None]], dim=1)
            return (window * weight).sum(1) + bias, window[:, 1:]

        _walk(op, args, step)

    return run


def prepare_delta_rule(op: DeltaProblem) -> Runner:
    def run(args: Arguments) -> None:
        q, k, v, g, beta = _exact(args, *op.inputs)
        if op.normalise:
            q, k = (x / (x.square().sum(-1, keepdim=True) + NORM_EPSILON).sqrt() for x in (q, k))

        def step(state: Tensor, row: int, token: int) -> tuple[Tensor, Tensor]:
            query, key = (x[row, token].repeat_interleave(op.group, 0)[:, None] for x in (q, k))
            state = state * g[row, token].exp()[:, None, None]
            error = v[row, token] - (state * key).sum(-1)
            state = state + (beta[row, token, :, None] * error)[..., None] * key
            return (state * query).sum(-1) / op.key_dim**0.5, state

        _walk(op, args, step)

    return run


def prepare_gating(op: GatingProblem) -> Runner:
    def run(args: Arguments) -> None:
        a_log, a, b, dt_bias = _exact(args, op.a_log, op.a, op.b, op.dt_bias)
        x = a + dt_bias
        scaled = op.sharpness * x
        softplus = torch.where(scaled > op.threshold, x, scaled.exp().log1p() / op.sharpness)
        args[op.g.position].copy_((-a_log.exp() * softplus).float())
        args[op.beta.position].copy_((1 / (1 + (-b).exp())).float())

    return run
