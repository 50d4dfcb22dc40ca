"""Attention and the cache writes.

Their contracts already describe a call as token-major views, so both routes run the same operation and the
providers' rules say whether it is canonical.
"""

from infinishim.canonical.contracts import attention as canonical
from infinishim.legacy.contracts import attention as legacy
from infinishim.routing.route import Route

PAGED_ATTENTION = Route("infini.ops.paged_attention_infinilm", legacy.paged_attention)
PAGED_ATTENTION_PREFILL = Route("infini.ops.paged_attention_prefill_infinilm", legacy.paged_attention_prefill)
PAGED_CACHING = Route("infini.ops.paged_caching_infinilm", legacy.paged_caching)

FLASH_ATTN_WITH_KVCACHE = Route(
    "infini.ops.flash_attn_with_kvcache", canonical.flash_attn_with_kvcache, indices=(0, 16)
)
FLASH_ATTN_VARLEN_FUNC = Route(
    "infini.ops.flash_attn_varlen_func", canonical.flash_attn_varlen_func, indices=(0, 8, 16)
)
RESHAPE_AND_CACHE_FLASH = Route("infini.ops.reshape_and_cache_flash", canonical.reshape_and_cache_flash)

CORE_PAGED_ATTENTION = Route("infinicore.paged_attention", legacy.paged_attention, renamed={"seq_lens": "cache_lens"})
CORE_PAGED_ATTENTION_PREFILL = Route(
    "infinicore.paged_attention_prefill",
    legacy.paged_attention_prefill,
    renamed={"seq_lens": "history_lens", "cum_seq_lens_q": "cu_seqlens_q"},
)
CORE_PAGED_CACHING = Route("infinicore.paged_caching", legacy.paged_caching)
CORE_MHA_VARLEN = Route("infinicore.mha_varlen", legacy.mha_varlen)
CORE_MHA_KVCACHE = Route("infinicore.mha_kvcache", legacy.mha_kvcache)


KV_CACHING = Route("infini.ops.kv_caching_infinilm", legacy.kv_caching)
CORE_KV_CACHING = Route("infinicore.kv_caching", legacy.kv_caching)
