"""FlashAttention-style operators, forward only, on whichever provider suits the call."""

from infinishim.canonical.attention import flash_attn_varlen_func, flash_attn_with_kvcache, reshape_and_cache_flash

__all__ = ["flash_attn_varlen_func", "flash_attn_with_kvcache", "reshape_and_cache_flash"]
