"""Read a tensor's metadata."""

from torch import Tensor

from .specs import ALIGNMENT, TensorSpec


def describe(name: str, position: int, tensor: Tensor) -> TensorSpec:
    """The spec of `tensor`, which is argument `position` of a call."""
    return TensorSpec(
        name,
        position,
        tuple(tensor.shape),
        tensor.stride(),
        str(tensor.dtype)[len("torch.") :],
        tensor.element_size(),
        str(tensor.device),
        tensor.data_ptr() % ALIGNMENT,
    )
