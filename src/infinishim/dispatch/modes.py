"""Keep the caller's inference mode and autocast from changing what a torch implementation does."""

import torch
from torch import Tensor

from infinishim.core.platform import Platform
from infinishim.core.views import Arguments, Runner


def writing_anywhere(run: Runner) -> Runner:
    """Let `run` write where a kernel can: into a tensor made under `inference_mode`, from outside that mode."""

    def run_in_mode(args: Arguments) -> object:
        if not torch.is_inference_mode_enabled():
            for arg in args:
                if type(arg) is Tensor and arg.is_inference():
                    with torch.inference_mode():
                        return run(args)
        return run(args)

    return run_in_mode


def without_autocast(run: Runner, platform: Platform) -> Runner:
    device_type = platform.device_type
    if not torch.amp.is_autocast_available(device_type):
        return run

    def run_exactly(args: Arguments) -> None:
        if torch.is_autocast_enabled(device_type):
            with torch.autocast(device_type, enabled=False):
                run(args)
        else:
            run(args)

    return run_exactly
