"""Recognise the vendor behind a torch device."""

import functools
import importlib.util
import os

import torch

from .platform import Platform

_OWN_DEVICE_TYPE = {"npu": "ascend", "musa": "moore", "mlu": "cambricon"}
_TRITON_VENDORS = ("nvidia", "iluvatar")


def _cuda_vendor() -> str:
    """Whose hardware answers to "cuda". NVIDIA comes last, because the others imitate it."""
    version = str(torch.__version__)
    if hasattr(torch, "corex") or "corex" in version:
        return "iluvatar"
    if "metax" in version:
        return "metax"
    if hasattr(torch, "__hcu_version__") or "+das" in version:
        return "hygon"
    return "amd" if torch.version.hip else "nvidia"


def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def platform_of(device: str) -> Platform:
    """The platform of a device such as "cuda:0"."""
    kind = device.partition(":")[0]
    if kind == "cpu":
        return Platform("cpu", "cpu", triton=os.environ.get("TRITON_INTERPRET") == "1" and _has_triton())
    if kind != "cuda":
        return Platform(_OWN_DEVICE_TYPE.get(kind, "other"), kind)
    vendor = _cuda_vendor()
    properties = torch.cuda.get_device_properties(device)
    capability = (properties.major, properties.minor)
    too_old = vendor == "nvidia" and capability < (8, 0)
    return Platform(
        vendor,
        "cuda",
        capability,
        properties.multi_processor_count,
        getattr(properties, "shared_memory_per_block_optin", 0) or 48 * 1024,
        triton=vendor in _TRITON_VENDORS and not too_old and _has_triton(),
    )


def default_device() -> str:
    """This machine's accelerator, or "cpu"."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None else f"{accelerator.type}:{torch.accelerator.current_device_index()}"


def is_capturing(device_type: str) -> bool:
    """Whether the current stream of such a device is recording a graph."""
    probe = getattr(getattr(torch, device_type, None), "is_current_stream_capturing", None)
    return probe is not None and bool(probe())
