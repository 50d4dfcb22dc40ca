"""Triton and torch kernels that the canonical and legacy sides share. Internal."""
