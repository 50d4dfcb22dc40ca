"""The causal convolution in plain torch."""

import torch

from infinishim.core.views import Arguments, Runner, viewer
from infinishim.kernels.linear.gathered import Gathered
from infinishim.kernels.linear.problem import ConvProblem


def prepare(op: ConvProblem) -> Runner:
    tensors = viewer(op.x, op.weight, op.bias, op.out)
    channels, width = op.weight.shape
    kept, count = width - 1, op.requests.count

    def run(args: Arguments) -> None:
        x, weight, bias, out = tensors(args)
        requests = Gathered(op.requests, args)
        offsets, owners = requests.offsets(), requests.owners()
        token, request, column = (torch.arange(n, device=x.device) for n in (len(owners), count, kept))

        # One line of inputs, in which each request's state stands just before its tokens.
        line = x.new_zeros(len(token) + (count + 2) * kept, channels, dtype=torch.float32)
        columns = (request[:, None] + 1) * kept + column
        window = token + (owners + 1) * kept
        line[offsets[:-1, None] + columns] = requests.initial().mT.float()
        line[window + kept] = x.flatten(0, 1).float()

        taps, windows = weight.T.float().contiguous(), len(line) - kept
        total = line[:windows] * taps[0]
        for tap in range(1, width):
            total.addcmul_(line[tap : tap + windows], taps[tap])
        if bias is not None:
            total += bias
        requests.finish(out, total[window].view(out.shape), line[offsets[1:, None] + columns].mT)

    return run
