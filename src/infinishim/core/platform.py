"""What a rule may know about the device. Needs no torch."""

from typing import NamedTuple


class Platform(NamedTuple):
    """A kind of device. Rules ask this, not a tensor's device, so that any machine can replay a call."""

    vendor: str
    """cpu, nvidia, amd, iluvatar, metax, hygon, moore, cambricon, ascend or other."""
    device_type: str
    """torch's name for it. Several vendors share "cuda"."""
    capability: tuple[int, int] = (0, 0)
    multiprocessors: int = 0
    shared_memory: int = 0
    """The most bytes that one block may use."""
    triton: bool = False
    """Whether the Triton kernels can run here. On a CPU that means Triton's interpreter."""

    @property
    def is_accelerator(self) -> bool:
        return self.device_type != "cpu"

    @property
    def prefers_triton(self) -> bool:
        return self.triton and self.is_accelerator


CPU = Platform("cpu", "cpu")
H100 = Platform("nvidia", "cuda", (9, 0), 132, 232448, triton=True)
