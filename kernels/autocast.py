"""Keep a caller's autocast from lowering the precision of a torch implementation."""

import torch

from ..core.platform import Platform
from ..core.views import Arguments, Runner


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
