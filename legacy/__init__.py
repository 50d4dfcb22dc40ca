"""The `*_infinilm` implementations that the router falls back to. Calling them skips routing and warnings."""

from .attention import paged_attention_infinilm, paged_attention_prefill_infinilm, paged_caching_infinilm

__all__ = ["paged_attention_infinilm", "paged_attention_prefill_infinilm", "paged_caching_infinilm"]
