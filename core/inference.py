"""Let torch code write where a kernel can: into a tensor made under `inference_mode`, from outside that mode."""

import torch
from torch import Tensor

from .views import Arguments, Runner


def writing_anywhere(run: Runner) -> Runner:
    def run_in_mode(args: Arguments) -> object:
        if not torch.is_inference_mode_enabled():
            for arg in args:
                if type(arg) is Tensor and arg.is_inference():
                    with torch.inference_mode():
                        return run(args)
        return run(args)

    return run_in_mode
