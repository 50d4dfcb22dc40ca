"""Attention for Hugging Face transformers' models, on `infinishim.canonical`."""

from infinishim.compat.transformers.registration import register

__all__ = ["register"]
