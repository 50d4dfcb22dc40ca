"""Stands in for `infini.ops`."""

from .attention import paged_attention_infinilm, paged_attention_prefill_infinilm, paged_caching_infinilm

__all__ = ["paged_attention_infinilm", "paged_attention_prefill_infinilm", "paged_caching_infinilm"]
