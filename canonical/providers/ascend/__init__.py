"""Huawei Ascend, through CANN's fused inference attention. Tested on a simulator only."""

import importlib

from infinishim.canonical.providers.ascend.launch import prepare
from infinishim.canonical.providers.ascend.rules import COSTS, OPTIONS, RULES
from infinishim.canonical.providers.provider import Implementation, Provider
from infinishim.core.platform import Platform
from infinishim.kernels.attention import Attention


def _load() -> str:
    package = importlib.import_module("torch_npu")
    if not hasattr(getattr(package, "npu_fused_infer_attention_score", None), "out"):
        raise ImportError(f"torch-npu {package.__version__} has no npu_fused_infer_attention_score.out")
    return f"torch-npu {package.__version__}"


PROVIDER = Provider(
    "ascend",
    "CANN's fused inference attention; tested on a simulator",
    {Attention: Implementation(prepare, RULES, COSTS, OPTIONS)},
    Platform("ascend", "npu"),
    _load,
)
