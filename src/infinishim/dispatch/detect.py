"""Recognise the vendor behind a torch device."""

import contextlib
import functools
import importlib.util
import os
from typing import Any

import torch

from infinishim.core.platform import Platform

_OWN_DEVICE_TYPE = {"npu": "ascend", "musa": "moore", "mlu": "cambricon"}
_TRITON_VENDORS = ("nvidia", "iluvatar")


def _cuda_vendor() -> str:
    """Whose hardware answers to "cuda". NVIDIA comes last, because the others imitate it."""
    version = str(torch.__version__).lower()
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


def _backend(device_type: str) -> Any:
    """torch's module for a kind of device, or None. Some vendors' packages add theirs only when imported."""
    if device_type in _OWN_DEVICE_TYPE and not hasattr(torch, device_type):
        with contextlib.suppress(ImportError, OSError, RuntimeError):
            importlib.import_module(f"torch_{device_type}")
    return getattr(torch, device_type, None)


def default_device() -> str:
    """This machine's accelerator, or "cpu"."""
    # Not `torch.accelerator`, which vendor builds of 2.7 cannot be trusted to fill in. "cuda" follows the
    # vendors' own types, because their porting layers make `torch.cuda` answer for them.
    for device_type in (*_OWN_DEVICE_TYPE, "cuda", "xpu", "mps"):
        backend = _backend(device_type)
        if backend is not None and backend.is_available():
            return f"{device_type}:{backend.current_device() if hasattr(backend, 'current_device') else 0}"
    return "cpu"


def usable_device(device: str) -> str:
    """A user's name for a device, as its tensors spell it. Raises `ValueError` if it is not here."""
    _backend(device.partition(":")[0])
    try:
        probe = torch.zeros(1, device=device)
        probe.item()
    except Exception as error:  # torch's choice of type depends on the backend
        problem = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise ValueError(f"device is {device!r}; needs one that torch can use here ({problem})") from None
    return str(probe.device)


def device_name(device: str) -> str:
    """The product's name, or "" if the backend gives none."""
    name_of = getattr(_backend(device.partition(":")[0]), "get_device_name", None)
    return "" if name_of is None else str(name_of(device))


def is_capturing(device_type: str) -> bool:
    """Whether the current stream of such a device is recording a graph."""
    probe = getattr(getattr(torch, device_type, None), "is_current_stream_capturing", None)
    return probe is not None and bool(probe())
