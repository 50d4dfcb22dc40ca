"""The gated delta rule in plain torch, in float32."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from infinishim.core.platform import Platform
from infinishim.core.views import Arguments, Runner, viewer
from infinishim.dispatch.modes import without_autocast
from infinishim.kernels.linear.gathered import Gathered
from infinishim.kernels.linear.problem import NORM_EPSILON, DeltaProblem

_CHUNK = 64
_SLAB = 32 * _CHUNK
"""Tokens that are worked on together. It bounds the temporaries of a long prompt."""


def _by_head(op: DeltaProblem, inputs: Sequence[Tensor]) -> list[Tensor]:
    """q, k, v, g and beta as (rows, Hv, tokens, size), where the gates have size 1. q comes scaled."""
    q, k, v, g, beta = (x.transpose(1, 2).float() for x in inputs)
    if op.normalise:
        q, k = (x * (x.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(op.group, 1) for x in (q * op.key_dim**-0.5, k))
    return [q, k, v, g[..., None], beta[..., None]]


def prepare_recurrent(op: DeltaProblem, platform: Platform) -> Runner:
    tensors = viewer(*op.inputs, op.out)

    def run(args: Arguments) -> None:
        *inputs, out = tensors(args)
        q, k, v, g, beta = _by_head(op, inputs)
        requests = Gathered(op.requests, args)
        state = requests.initial().float().mul_(g.exp())
        state.addcmul_((beta * (v - k @ state.mT)).mT, k)
        requests.finish(out, (q @ state.mT).transpose(1, 2), state)

    return without_autocast(run, platform)


def _through_chunks(inputs: Sequence[Tensor], state: Tensor) -> Tensor:
    """Carry `state`, in place, through the tokens of `_by_head`'s tensors, and return their outputs.

    A token adds `u kᵀ` to the state, where u depends linearly on the earlier u of its chunk and on the state
    before the chunk. One triangular solve, for all chunks at once, leaves only the second dependence.
    """
    tokens = inputs[0].shape[2]
    size = min(_CHUNK, tokens)
    q, k, v, g, beta = (torch.nn.functional.pad(x, (0, 0, 0, -tokens % size)).unflatten(2, (-1, size)) for x in inputs)
    # Summed pair by pair: a difference of two running sums would lose small gates behind a large one.
    between = g.expand(*g.shape[:-1], size).tril(-1).cumsum(-2).exp().tril()
    from_start = g.cumsum(-2).exp()
    solved = torch.linalg.solve_triangular(
        beta * between * (k @ k.mT),
        beta * torch.cat([v, from_start * k], dim=-1),
        upper=False,
        unitriangular=True,
    )
    fresh, recall = solved.split([v.shape[-1], k.shape[-1]], dim=-1)
    scores = between * (q @ k.mT)
    q, k = q * from_start, k * between[..., -1, :, None]
    outputs = []
    for chunk in range(q.shape[2]):
        u = fresh[:, :, chunk] - recall[:, :, chunk] @ state.mT
        outputs.append(q[:, :, chunk] @ state.mT + scores[:, :, chunk] @ u)
        state.mul_(from_start[:, :, chunk, -1:]).add_(u.mT @ k[:, :, chunk])
    return torch.cat(outputs, dim=2)[:, :, :tokens]


def prepare_chunked(op: DeltaProblem, platform: Platform) -> Runner:
    tensors = viewer(*op.inputs, op.out)

    def run(args: Arguments) -> None:
        *inputs, out = tensors(args)
        requests = Gathered(op.requests, args)
        states = requests.initial().float()
        if op.requests.offsets is None:
            spans = [(states, (0, op.requests.tokens))]
        else:
            spans = list(zip(states.split(1), pairwise(requests.offsets().tolist()), strict=True))
        for state, (start, end) in spans:
            for first in range(start, end, _SLAB):
                slab = slice(first, min(first + _SLAB, end))
                result = _through_chunks(_by_head(op, [x[:, slab] for x in inputs]), state)
                out[:, slab] = result.transpose(1, 2)
        requests.finish(out, out, states)

    return without_autocast(run, platform)
