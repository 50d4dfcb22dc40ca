"""Pick tokens from logits. Nothing here waits for the device, except the check for NaN."""

from infinishim.kernels.sampling.operation import Sample, sample_at, sample_rows
from infinishim.kernels.sampling.randomness import traceable_seed

__all__ = ["Sample", "sample_at", "sample_rows", "traceable_seed"]
