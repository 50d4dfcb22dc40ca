"""Put a case's tensors on the device, in memory that shows any stray write."""

import torch
from torch import Tensor

from infinishim.canonical.conformance.inputs import Inputs

_MARGIN = 256
_MARK = 77
_MOST_MARKED = 2**28
"""Elements. The gaps of a wider tensor are left untouched, so that they need no real memory on a CPU."""


class Placed:
    """The arguments of one call. Each tensor has marked margins, and marked gaps if it is strided."""

    def __init__(self, inputs: Inputs, device: str) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._marked: dict[str, Tensor] = {}
        for name, host in inputs.tensors.items():
            strides = inputs.strides.get(name, host.stride())
            extent = 1 + sum((size - 1) * stride for size, stride in zip(host.shape, strides, strict=True))
            memory = torch.empty(extent + 2 * _MARGIN, dtype=host.dtype, device=device)
            if extent <= _MOST_MARKED:
                self._marked[name] = memory.fill_(_MARK)
            self.tensors[name] = memory.as_strided(host.shape, strides, _MARGIN)
        self.args = tuple(self.tensors.values())
        self.operation = inputs.operation(self.tensors)
        self.load(inputs)

    def load(self, inputs: Inputs) -> None:
        for name, tensor in self.tensors.items():
            if name in self._marked:
                tensor.copy_(inputs.tensors[name])
            else:
                for target, source in zip(tensor, inputs.tensors[name], strict=True):
                    target.copy_(source)

    def read(self, name: str) -> Tensor:
        tensor = self.tensors[name]
        return tensor.cpu() if name in self._marked else torch.stack([part.cpu() for part in tensor])

    def overrun(self) -> list[str]:
        """The tensors whose surroundings have been written."""
        names = []
        for name, memory in self._marked.items():
            tensor = self.tensors[name]
            if tensor.is_contiguous():
                around = torch.cat([memory[:_MARGIN], memory[-_MARGIN:]])
            else:
                around = memory.clone()
                around.as_strided(tensor.shape, tensor.stride(), _MARGIN).fill_(_MARK)
            if (around != _MARK).any():
                names.append(name)
        return names
