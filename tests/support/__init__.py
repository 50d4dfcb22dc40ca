"""Inputs and references for the tests. The references import nothing from infinishim."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
"""Where the Triton kernels run: the GPU, or else the CPU under Triton's interpreter."""
