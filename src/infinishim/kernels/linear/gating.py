"""The gates in plain torch."""

import torch

from infinishim.core.views import Arguments, Runner, viewer
from infinishim.kernels.linear.problem import GatingProblem


def prepare(op: GatingProblem) -> Runner:
    tensors = viewer(*op.tensors)
    threshold = min(op.threshold, 20.0)  # beyond it, float32's softplus is x until the exponential overflows

    def run(args: Arguments) -> None:
        a_log, a, b, dt_bias, g, beta = tensors(args)
        softplus = torch.nn.functional.softplus(a.float() + dt_bias, op.sharpness, threshold)
        torch.mul(softplus, -a_log.float().exp(), out=g)
        torch.sigmoid(b.float(), out=beta)

    return run
